// fastctc._cpu. Pointers are trusted: the Python side checks shapes and owns the memory.
#include "bindings.h"
#include "cpu/kernels.h"

namespace py = pybind11;
using namespace fastctc;
using cpu::Kernels;

namespace {

// The method that runs a kernel on as much scratch memory as it asks for.
template <class Params>
auto method_with_scratch(int64_t (*Kernels::*bytes)(const Params&, int),
                         void (*Kernels::*kernel)(const Params&, void*, int)) {
  return [=](const Kernels& kernels, const py::tuple& fields, int threads,
             const py::function& empty_float32) {
    const auto params = unpack<Params>(fields);
    Scratch scratch{empty_float32, {}};
    void* memory = scratch((kernels.*bytes)(params, threads));
    py::gil_scoped_release released;
    (kernels.*kernel)(params, memory, threads);
  };
}

bool ctc_forward(const Kernels& kernels, const py::tuple& fields, int threads,
                 const py::function& empty_int32) {
  const auto params = unpack<CtcForwardParams>(fields);
  Scratch scratch{empty_int32, {}};
  py::gil_scoped_release released;
  return cpu::ctc_forward(kernels, params, threads, std::ref(scratch));
}

bool ctc_labels(const py::tuple& fields, const py::tuple& out) {
  const auto params = unpack<CtcForwardParams>(fields);
  const auto labels = unpack<CtcLabels>(out);
  py::gil_scoped_release released;
  return cpu::ctc_labels(params, labels);
}

// The method that runs a kernel which needs nothing but its parameters.
template <class Result, class Params>
auto method(Result (*Kernels::*kernel)(const Params&, int)) {
  return [kernel](const Kernels& kernels, const py::tuple& fields, int threads) {
    const auto params = unpack<Params>(fields);
    py::gil_scoped_release released;
    return (kernels.*kernel)(params, threads);
  };
}

}  // namespace

PYBIND11_MODULE(_cpu, m) {
  m.attr("why_no_cuda") = FASTCTC_WHY_NO_CUDA;
  py::class_<Kernels>(m, "Kernels", py::module_local())
      .def_readonly("name", &Kernels::name)
      .def_readonly("lanes", &Kernels::lanes)
      .def("conv_forward",
           method_with_scratch(&Kernels::conv_forward_scratch, &Kernels::conv_forward))
      .def("conv_backward",
           method_with_scratch(&Kernels::conv_backward_scratch, &Kernels::conv_backward))
      .def("ctc_forward", ctc_forward)
      .def("row_gradient", method(&Kernels::row_gradient))
      .def("token_loss", method(&Kernels::token_loss))
      .def("token_gradient", method(&Kernels::token_gradient))
      .def("frame_chunk", method(&Kernels::frame_chunk))
      .def("rescale", method(&Kernels::rescale));
  m.def("ctc_labels", ctc_labels);
  m.def("ask_for_huge_pages", [](uintptr_t start, int64_t bytes) {
    cpu::ask_for_huge_pages(reinterpret_cast<void*>(start), bytes);
  });
  m.def("supported_kernels", [] {
    py::dict found;
    for (int i = 0; const Kernels* k = cpu::supported_kernels(i); ++i) {
      found[k->name] = py::cast(k, py::return_value_policy::reference);
    }
    return found;
  });
}
