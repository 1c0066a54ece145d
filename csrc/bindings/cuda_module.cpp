// fastctc._cuda. Pointers are trusted: the Python side checks shapes and owns the memory. Calls
// only enqueue work, but release the GIL because a full launch queue makes them wait.
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "bindings/common.h"
#include "bindings/conv.h"
#include "bindings/ctc.h"
#include "bindings/tokens.h"
#include "cuda/kernels.h"

namespace py = pybind11;
using namespace fastctc;

namespace {

// The arguments of the calls in fastctc/backends/cuda.py.
struct CtcForwardCall {
  FASTCTC_FIELDS(problem, out, segment_frames, allocator);
};
struct LabelLayerCall {
  FASTCTC_FIELDS(found, weight, bias, out);
};
struct DeadFramesCall {
  FASTCTC_FIELDS(frames, upstream, fed, dead);
};

void conv_backward(cuda::Queue queue, const python::ConvBackwardCall& call) {
  const auto params = conv_backward_params(call);
  Scratch scratch{call.allocator.object, {}};
  py::gil_scoped_release released;
  cuda::conv_backward(params, queue, std::ref(scratch));
}

void ctc_forward(cuda::Queue queue, const CtcForwardCall& call) {
  const auto params = ctc_forward_params(call.problem, call.out);
  const int segment_frames = call.segment_frames;
  Scratch scratch{call.allocator.object, {}};
  py::gil_scoped_release released;
  cuda::ctc_forward(params, segment_frames, queue, std::ref(scratch));
}

void ctc_labels(cuda::Queue queue, const python::CtcLabelsCall& call) {
  const auto params = ctc_labels_params(call);
  py::gil_scoped_release released;
  cuda::ctc_labels(params.problem, params.out, queue);
}

LabelLayerParams label_layer_params(const LabelLayerCall& call) {
  const python::CtcColumns found = call.found;
  const python::LabelLayer out = call.out;
  return {
      .columns = found.columns,
      .places = found.places,
      .sizes = found.sizes,
      .weight = call.weight,
      .bias = call.bias,
      .weight_out = out.weight,
      .offsets = out.offsets,
      .targets = out.targets,
      .sizes_out = out.sizes,
      .longest = out.targets.size(1),
      .places_stride = strides_of(found.places.object)[0].cast<int64_t>(),
  };
}

DeadFramesParams dead_frames_params(const DeadFramesCall& call) {
  return {
      .frames = call.frames,
      .upstream = call.upstream,
      .fed = call.fed,
      .dead = call.dead,
      .batch = call.dead.size(0),
      .time = call.dead.size(1),
  };
}

cuda::Queue queue_of(int device, uintptr_t stream) {
  return {.device = device, .stream = reinterpret_cast<void*>(stream)};
}

// Every function takes a device's index, a stream's address, and its arguments as a named tuple or
// a dict.
template <class Call>
auto function(void (*enqueue)(cuda::Queue, const Call&)) {
  return [=](int device, uintptr_t stream, py::handle arguments) {
    enqueue(queue_of(device, stream), read_fields<Call>(arguments));
  };
}

// The function for a kernel that needs nothing but its parameters.
template <class Call, class Params>
auto function(Params (*params_of)(const Call&), void (*enqueue)(const Params&, cuda::Queue)) {
  return [=](int device, uintptr_t stream, py::handle arguments) {
    const Params params = params_of(read_fields<Call>(arguments));
    py::gil_scoped_release released;
    enqueue(params, queue_of(device, stream));
  };
}

// By device, the kernels whose launches need not ask fastctc/_verify/gate.py again.
std::set<std::pair<int, const void*>> trusted;
std::mutex trusted_mutex;

}  // namespace

void fastctc::cuda::admit(int device, const char* name, const void* kernel, bool has_work) {
  if (const std::lock_guard lock(trusted_mutex); trusted.count({device, kernel})) return;
  // A kernel's place within this module is the same in every process.
  const auto place = reinterpret_cast<intptr_t>(kernel) - reinterpret_cast<intptr_t>(&probe);
  const std::string variant = std::string(name) + " " + std::to_string(place);
  const py::gil_scoped_acquire acquired;
  const py::object ask = py::module_::import("fastctc._verify.gate").attr("admit");
  if (!ask(device, "cuda", variant, has_work).cast<bool>()) return;
  const std::lock_guard lock(trusted_mutex);
  trusted.insert({device, kernel});
}

PYBIND11_MODULE(_cuda, m) {
  learn_dtypes();
  py::register_local_exception<cuda::LoadError>(m, "LoadError", PyExc_RuntimeError);
  m.def("probe", cuda::probe);
  m.def("forget_checks", [] {
    const std::lock_guard lock(trusted_mutex);
    trusted.clear();
  });
  m.def("conv_forward", function(conv_forward_params, cuda::conv_forward));
  m.def("conv_backward", function(conv_backward));
  m.def("ctc_forward", function(ctc_forward));
  m.def("ctc_labels", function(ctc_labels));
  m.def("ctc_chunk", function(ctc_chunk_params, cuda::ctc_chunk));
  m.def("label_layer", function(label_layer_params, cuda::label_layer));
  m.def("dead_frames", function(dead_frames_params, cuda::dead_frames));
  m.def("row_gradient", function(row_gradient_params, cuda::row_gradient));
  m.def("rescale", function(rescale_params, cuda::rescale));
  m.def("token_loss", function(token_loss_params, cuda::token_loss));
  m.def("token_gradient", function(token_gradient_params, cuda::token_gradient));
}
