// fastctc._cpu. Pointers are trusted: the Python side checks shapes and owns the memory.
#include "bindings.h"
#include "cpu/kernels.h"

namespace py = pybind11;
using namespace fastctc;
using cpu::Kernels;

namespace {

bool ctc_forward(const Kernels& kernels, const py::tuple& fields, int threads,
                 const py::function& empty_int32) {
  const auto params = unpack<CtcForwardParams>(fields);
  Scratch scratch{empty_int32, {}};
  py::gil_scoped_release released;
  return cpu::ctc_forward(kernels, params, threads, std::ref(scratch));
}

void row_gradient(const Kernels& kernels, const py::tuple& fields, int threads) {
  const auto params = unpack<RowGradientParams>(fields);
  py::gil_scoped_release released;
  kernels.row_gradient(params, threads);
}

}  // namespace

PYBIND11_MODULE(_cpu, m) {
  m.attr("why_no_cuda") = FASTCTC_WHY_NO_CUDA;
  py::class_<Kernels>(m, "Kernels", py::module_local())
      .def_readonly("name", &Kernels::name)
      .def_readonly("lanes", &Kernels::lanes)
      .def("ctc_forward", ctc_forward)
      .def("row_gradient", row_gradient);
  m.def("supported_kernels", [] {
    py::dict found;
    for (int i = 0; const Kernels* k = cpu::supported_kernels(i); ++i) {
      found[k->name] = py::cast(k, py::return_value_policy::reference);
    }
    return found;
  });
}
