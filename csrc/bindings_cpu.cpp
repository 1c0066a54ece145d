// fastctc._cpu. Pointers are trusted: the Python side checks shapes and owns the memory.
#include <chrono>
#include <future>

#include "align_params.h"
#include "bindings.h"
#include "cpu/kernels.h"
#include "direct_launch.h"

namespace py = pybind11;
using namespace fastctc;
using cpu::Kernels;

namespace {

// The method that runs a kernel on as much scratch memory as it asks for.
template <class Params>
auto method_with_scratch(int64_t (*Kernels::*bytes)(const Params&, int),
                         void (*Kernels::*kernel)(const Params&, void*, int)) {
  return [=](const Kernels& kernels, int threads, const py::tuple& fields, py::handle allocator) {
    const auto params = unpack<Params>(fields);
    Scratch scratch{allocator, {}};
    void* memory = scratch((kernels.*bytes)(params, threads));
    py::gil_scoped_release released;
    (kernels.*kernel)(params, memory, threads);
  };
}

// Only the main thread can see Ctrl-C, and in the kernel's team it might be waiting for the others.
// So `work` gets a thread of its own, while this one looks for signals. Called without the GIL.
void run_interruptibly(const std::function<void(const bool* stop)>& work) {
  bool stop = false;
  auto done = std::async(std::launch::async, work, &stop);
  while (done.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
    py::gil_scoped_acquire held;
    if (PyErr_CheckSignals() == 0) continue;
    __atomic_store_n(&stop, true, __ATOMIC_RELAXED);
    throw py::error_already_set();  // and the future's destructor waits for the thread
  }
  done.get();
}

bool ctc_forward(const Kernels& kernels, int threads, const py::tuple& fields,
                 py::handle allocator) {
  const auto params = unpack<CtcForwardParams>(fields);
  Scratch scratch{allocator, {}};
  py::gil_scoped_release released;
  return cpu::ctc_forward(kernels, params, threads, std::ref(scratch), run_interruptibly);
}

void align(const Kernels& kernels, int threads, const py::tuple& fields, py::handle allocator) {
  const auto p = unpack<AlignParams>(fields);
  Scratch scratch{allocator, {}};
  void* memory = scratch(kernels.align_scratch(p, threads));
  py::gil_scoped_release released;
  const auto work = [&](const bool* stop) { kernels.align(p, memory, threads, stop); };
  const bool never = false;
  const double cells = double(p.x.batch) * p.x.time * (p.longest + p.x.width + 64);
  cells < (1 << 29) ? work(&never) : run_interruptibly(work);  // a tenth of a second or so
}

bool ctc_labels(const CtcForwardParams& p, const CtcLabels& out) {
  return cpu::ctc_labels(p, out, kPlanes);
}

// The method that runs a function of two structs, on one thread and any instruction set.
template <class Out>
auto method_on_labels(bool (*function)(const CtcForwardParams&, const Out&)) {
  return [function](const Kernels&, int, const py::tuple& fields, const py::tuple& results) {
    const auto params = unpack<CtcForwardParams>(fields);
    const auto out = unpack<Out>(results);
    py::gil_scoped_release released;
    return function(params, out);
  };
}

// The same for a function of one struct.
template <class Result, class Params>
auto method(Result (*function)(const Params&)) {
  return [function](const Kernels&, int, const py::tuple& fields) {
    const auto params = unpack<Params>(fields);
    py::gil_scoped_release released;
    return function(params);
  };
}

// The method that runs a kernel which needs nothing but its parameters.
template <class Result, class Params>
auto method(Result (*Kernels::*kernel)(const Params&, int)) {
  return [kernel](const Kernels& kernels, int threads, const py::tuple& fields) {
    const auto params = unpack<Params>(fields);
    py::gil_scoped_release released;
    return (kernels.*kernel)(params, threads);
  };
}

}  // namespace

PYBIND11_MODULE(_cpu, m) {
  learn_dtypes();
  exchange::learn(py::module_::import("torch").attr("Tensor").ptr());
  m.attr("why_no_cuda") = FASTCTC_WHY_NO_CUDA;
  py::class_<Kernels>(m, "Kernels", py::module_local())
      .def_readonly("name", &Kernels::name)
      .def_readonly("lanes", &Kernels::lanes)
      .def("conv_forward",
           method_with_scratch(&Kernels::conv_forward_scratch, &Kernels::conv_forward))
      .def("conv_backward",
           method_with_scratch(&Kernels::conv_backward_scratch, &Kernels::conv_backward))
      .def("align", align)
      .def("ctc_forward", ctc_forward)
      .def("row_gradient", method(&Kernels::row_gradient))
      .def("ctc_labels", method_on_labels(ctc_labels))
      .def("label_columns", method_on_labels(cpu::label_columns))
      .def("count_tokens", method(cpu::count_tokens))
      .def("total", method(cpu::total))
      .def("token_total", method(&Kernels::token_total))
      .def("token_chunk", method(&Kernels::token_chunk))
      .def("token_gradient", method(&Kernels::token_gradient))
      .def("ctc_chunk", method(&Kernels::ctc_chunk))
      .def("rescale", method(&Kernels::rescale));
  m.def("launch_key", LaunchKey::of);
  static PyMethodDef plain[] = {
      {"direct_launch", PyCFunction(reinterpret_cast<void (*)()>(direct_launch)), METH_FASTCALL,
       nullptr},
      {}};
  if (PyModule_AddFunctions(m.ptr(), plain) != 0) throw py::error_already_set();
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
