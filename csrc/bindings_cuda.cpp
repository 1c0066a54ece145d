// fastctc._cuda. Pointers are trusted: the Python side checks shapes and owns the memory. Calls
// only enqueue work, but release the GIL because a full launch queue makes them wait.
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "bindings.h"
#include "cuda/kernels.h"

namespace py = pybind11;
using namespace fastctc;

namespace {

// A device's index and a stream's address. `unpack` would take the second for a tensor.
cuda::Queue queue_of(const py::tuple& queue) {
  return {queue[0].cast<int>(), reinterpret_cast<void*>(queue[1].cast<uintptr_t>())};
}

void conv_forward(const py::tuple& queue, const py::tuple& fields, py::handle /* no scratch */) {
  const auto where = queue_of(queue);
  const auto params = unpack<ConvForwardParams>(fields);
  py::gil_scoped_release released;
  cuda::conv_forward(params, where);
}

void conv_backward(const py::tuple& queue, const py::tuple& fields, py::handle allocator) {
  const auto where = queue_of(queue);
  const auto params = unpack<ConvBackwardParams>(fields);
  Scratch scratch{allocator, {}};
  py::gil_scoped_release released;
  cuda::conv_backward(params, where, std::ref(scratch));
}

void ctc_forward(const py::tuple& queue, const py::tuple& fields, int segment_frames,
                 py::handle allocator) {
  const auto where = queue_of(queue);
  const auto params = unpack<CtcForwardParams>(fields);
  Scratch scratch{allocator, {}};
  py::gil_scoped_release released;
  cuda::ctc_forward(params, segment_frames, where, std::ref(scratch));
}

void ctc_labels(const py::tuple& queue, const py::tuple& fields, const py::tuple& out) {
  const auto where = queue_of(queue);
  const auto params = unpack<CtcForwardParams>(fields);
  const auto labels = unpack<CtcLabels>(out);
  py::gil_scoped_release released;
  cuda::ctc_labels(params, labels, where);
}

// The function that enqueues a kernel which needs nothing but its parameters.
template <class Params>
auto function(void (*enqueue)(const Params&, cuda::Queue)) {
  return [enqueue](const py::tuple& queue, const py::tuple& fields) {
    const auto where = queue_of(queue);
    const auto params = unpack<Params>(fields);
    py::gil_scoped_release released;
    enqueue(params, where);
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
  m.def("conv_forward", conv_forward);
  m.def("conv_backward", conv_backward);
  m.def("ctc_forward", ctc_forward);
  m.def("ctc_labels", ctc_labels);
  m.def("forget_checks", [] {
    const std::lock_guard lock(trusted_mutex);
    trusted.clear();
  });
  m.def("row_gradient", function(cuda::row_gradient));
  m.def("token_loss", function(cuda::token_loss));
  m.def("token_gradient", function(cuda::token_gradient));
  m.def("ctc_chunk", function(cuda::ctc_chunk));
  m.def("label_layer", function(cuda::label_layer));
  m.def("dead_frames", function(cuda::dead_frames));
  m.def("rescale", function(cuda::rescale));
}
