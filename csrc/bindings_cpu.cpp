// fastctc._cpu. Pointers are trusted: the Python side checks shapes and owns the memory.
#include "bindings.h"
#include "cpu/kernels.h"

namespace py = pybind11;
using namespace fastctc;
using cpu::Kernels;

namespace {

// Unpacks the parameters, then calls kernel(params, rest...) without the GIL.
template <class Params, class Result, class... Rest>
Result run(Result (*kernel)(const Params&, Rest...), const py::tuple& fields, Rest... rest) {
  const auto params = unpack<Params>(fields);
  py::gil_scoped_release released;
  return kernel(params, rest...);
}

}  // namespace

PYBIND11_MODULE(_cpu, m) {
  using Fields = const py::tuple&;
  py::class_<Kernels>(m, "Kernels", py::module_local())
      .def_readonly("name", &Kernels::name)
      .def_readonly("lanes", &Kernels::lanes)
      .def("row_stats",
           [](const Kernels& k, Fields p, int threads) { run(k.row_stats, p, threads); })
      .def("row_gradient",
           [](const Kernels& k, Fields p, int threads) { run(k.row_gradient, p, threads); })
      .def("ctc_lattice_scratch", [](const Kernels& k, Fields p,
                                     int threads) { return run(k.ctc_lattice_scratch, p, threads); })
      .def("ctc_lattice", [](const Kernels& k, Fields p, uintptr_t scratch, int threads) {
        run(k.ctc_lattice, p, reinterpret_cast<void*>(scratch), threads);
      });
  m.def("ctc_labels", [](Fields p) { run(cpu::ctc_labels, p); });
  m.def("ctc_reduce", [](Fields p) { run(cpu::ctc_reduce, p); });
  m.def("supported_kernels", [] {
    py::dict found;
    for (int i = 0; const Kernels* k = cpu::supported_kernels(i); ++i) {
      found[k->name] = py::cast(k, py::return_value_policy::reference);
    }
    return found;
  });
}
