// fastctc._cpu. Pointers are trusted: the Python side checks shapes and owns the memory.
#include <chrono>
#include <future>

#include "bindings/align.h"
#include "bindings/common.h"
#include "bindings/conv.h"
#include "bindings/ctc.h"
#include "bindings/direct_launch.h"
#include "bindings/divergence.h"
#include "bindings/subsample.h"
#include "bindings/tokens.h"
#include "bindings/transducer.h"
#include "cpu/kernels.h"

namespace py = pybind11;
using namespace fastctc;
using cpu::Kernels;

namespace {

// The arguments of the calls in fastctc/backends/cpu.py.
struct AlignCall {
  FASTCTC_FIELDS(problem, out, allocator);
};
struct CtcForwardCall {
  FASTCTC_FIELDS(problem, out, allocator);
};
struct LabelColumnsCall {
  FASTCTC_FIELDS(problem, bias, columns, offsets, targets, sizes);
};
struct CountTokensCall {
  FASTCTC_FIELDS(tokens, ignore_index, classes, live, total_weight);
};
struct TotalCall {
  FASTCTC_FIELDS(losses, divisor, total);
};
struct TokenTotalCall {
  FASTCTC_FIELDS(problem, normalizer, losses, labels, terms, total, divisor);
};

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

void align(const Kernels& kernels, int threads, const AlignCall& call) {
  const auto params = align_params(call.problem, call.out);
  Scratch scratch{call.allocator.object, {}};
  void* memory = scratch(kernels.align_scratch(params, threads));
  py::gil_scoped_release released;
  const auto work = [&](const bool* stop) { kernels.align(params, memory, threads, stop); };
  const Rows& x = params.x;
  const double cells = double(x.batch) * x.time * (params.longest + x.width + 64);
  if (cells < (1 << 29)) {  // a tenth of a second or so
    const bool never = false;
    work(&never);
  } else {
    run_interruptibly(work);
  }
}

bool ctc_forward(const Kernels& kernels, int threads, const CtcForwardCall& call) {
  const auto params = ctc_forward_params(call.problem, call.out);
  Scratch scratch{call.allocator.object, {}};
  py::gil_scoped_release released;
  return cpu::ctc_forward(kernels, params, threads, std::ref(scratch), run_interruptibly);
}

bool ctc_labels(const Kernels&, int, const python::CtcLabelsCall& call) {
  const auto params = ctc_labels_params(call);
  py::gil_scoped_release released;
  return cpu::ctc_labels(params.problem, params.out, kPlanes);
}

bool label_columns(const Kernels&, int, const LabelColumnsCall& call) {
  const auto problem = columns_params(call.problem, call.columns);
  const cpu::LabelColumnsParams params{
      .bias = call.bias,
      .offsets = call.offsets,
      .targets = call.targets,
      .sizes = call.sizes,
  };
  py::gil_scoped_release released;
  return cpu::label_columns(problem, params);
}

int64_t count_tokens(const Kernels&, int, const CountTokensCall& call) {
  const cpu::CountTokensParams params{
      .tokens = tokens_of(call.tokens, call.ignore_index),
      .count = call.live.size(0),
      .classes = call.classes,
      .live = call.live,
      .total_weight = call.total_weight,
  };
  py::gil_scoped_release released;
  return cpu::count_tokens(params);
}

void total(const Kernels&, int, const TotalCall& call) {
  const cpu::TotalParams params{
      .losses = call.losses,
      .count = call.losses.size(0),
      .divisor = call.divisor,
      .total = call.total,
  };
  py::gil_scoped_release released;
  cpu::total(params);
}

cpu::TokenTotalParams token_total_params(const TokenTotalCall& call) {
  TokenLossParams each = token_problem_params(call.problem);
  each.loss = call.losses;
  each.labels = call.labels;
  each.terms = call.terms;
  return {.each = each, .normalizer = call.normalizer, .loss = call.total, .divisor = call.divisor};
}

cpu::TokenTotalParams unreduced_params(const python::TokenLossCall& call) {
  return {
      .each = token_loss_params(call),
      .normalizer = nullptr,
      .loss = nullptr,
      .divisor = nullptr,
  };
}

cpu::TokenChunkParams token_chunk_params(const python::TokenChunk& chunk) {
  TokenLossParams each = token_problem_params(chunk.problem);
  each.loss = chunk.losses;
  return {
      .each = each,
      .with_gradient = chunk.with_gradient,
      .upstream = chunk.upstream,
      .divisor = chunk.divisor,
  };
}

// Every method takes the number of threads, and its arguments as a named tuple or a dict.
template <class Result, class Call>
auto method(Result (*function)(const Kernels&, int, const Call&)) {
  return [=](const Kernels& kernels, int threads, py::handle arguments) {
    return function(kernels, threads, read_fields<Call>(arguments));
  };
}

// The method for a kernel that needs nothing but its parameters.
template <class Result, class Call, class Params>
auto method(Params (*params_of)(const Call&), Result (*Kernels::*kernel)(const Params&, int)) {
  return [=](const Kernels& kernels, int threads, py::handle arguments) {
    const Params params = params_of(read_fields<Call>(arguments));
    py::gil_scoped_release released;
    return (kernels.*kernel)(params, threads);
  };
}

// The method that runs a kernel on as much scratch memory as it asks for.
template <class Call, class Params>
auto method(Params (*params_of)(const Call&), int64_t (*Kernels::*bytes)(const Params&, int),
            void (*Kernels::*kernel)(const Params&, void*, int)) {
  return [=](const Kernels& kernels, int threads, py::handle arguments) {
    const auto call = read_fields<Call>(arguments);
    const Params params = params_of(call);
    Scratch scratch{call.allocator.object, {}};
    void* memory = scratch((kernels.*bytes)(params, threads));
    py::gil_scoped_release released;
    (kernels.*kernel)(params, memory, threads);
  };
}

}  // namespace

PYBIND11_MODULE(_cpu, m) {
  learn_dtypes();
  dlpack::learn(py::module_::import("torch").attr("Tensor").ptr());
  m.attr("why_no_cuda") = FASTCTC_WHY_NO_CUDA;
  py::class_<Kernels>(m, "Kernels", py::module_local())
      .def_readonly("name", &Kernels::name)
      .def_readonly("lanes", &Kernels::lanes)
      .def("align", method(align))
      .def("conv_forward",
           method(conv_forward_params, &Kernels::conv_forward_scratch, &Kernels::conv_forward))
      .def("conv_backward",
           method(conv_backward_params, &Kernels::conv_backward_scratch, &Kernels::conv_backward))
      .def("subsample_forward",
           method(subsample_forward_params, &Kernels::subsample_forward_scratch,
                  &Kernels::subsample_forward))
      .def("subsample_backward",
           method(subsample_backward_params, &Kernels::subsample_backward_scratch,
                  &Kernels::subsample_backward))
      .def("ctc_forward", method(ctc_forward))
      .def("ctc_labels", method(ctc_labels))
      .def("label_columns", method(label_columns))
      .def("ctc_chunk", method(ctc_chunk_params, &Kernels::ctc_chunk))
      .def("row_gradient", method(row_gradient_params, &Kernels::row_gradient))
      .def("rescale", method(rescale_params, &Kernels::rescale))
      .def("count_tokens", method(count_tokens))
      .def("total", method(total))
      .def("token_loss", method(unreduced_params, &Kernels::token_total))
      .def("token_total", method(token_total_params, &Kernels::token_total))
      .def("token_chunk", method(token_chunk_params, &Kernels::token_chunk))
      .def("token_gradient", method(token_gradient_params, &Kernels::token_gradient))
      .def("divergence", method(divergence_params, &Kernels::divergence))
      .def("divergence_gradient", method(divergence_gradient_params, &Kernels::divergence_gradient))
      .def("cell_scores", method(cell_scores_params, &Kernels::cell_scores))
      .def("cell_gradient", method(cell_gradient_params, &Kernels::cell_gradient))
      .def("transducer_lattice", method(transducer_params, &Kernels::transducer_lattice_scratch,
                                        &Kernels::transducer_lattice))
      .def("joiner_rows", method(joiner_rows_params, &Kernels::joiner_rows))
      .def("joiner_scores",
           method(joiner_scores_params, &Kernels::joiner_scores_scratch, &Kernels::joiner_scores))
      .def("joiner_gradient", method(joiner_gradient_params, &Kernels::joiner_gradient));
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
