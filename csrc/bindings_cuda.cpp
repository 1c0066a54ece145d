// fastctc._cuda. Pointers are trusted: the Python side checks shapes and owns the memory. Calls
// only enqueue work, but release the GIL because a full launch queue makes them wait.
#include "bindings.h"
#include "cuda/kernels.h"

namespace py = pybind11;
using namespace fastctc;

namespace {

void ctc_forward(const py::tuple& queue, const py::tuple& fields, const py::function& empty_int32) {
  const auto where = unpack<cuda::Queue>(queue);
  const auto params = unpack<CtcForwardParams>(fields);
  Scratch scratch{empty_int32, {}};
  py::gil_scoped_release released;
  cuda::ctc_forward(params, where, std::ref(scratch));
}

void row_gradient(const py::tuple& queue, const py::tuple& fields) {
  const auto where = unpack<cuda::Queue>(queue);
  const auto params = unpack<RowGradientParams>(fields);
  py::gil_scoped_release released;
  cuda::row_gradient(params, where);
}

}  // namespace

PYBIND11_MODULE(_cuda, m) {
  m.def("probe", cuda::probe);
  m.def("ctc_forward", ctc_forward);
  m.def("row_gradient", row_gradient);
}
