// The CUDA backend's entry points. They only enqueue work, and throw std::runtime_error on any
// CUDA error.
#pragma once

#include <functional>
#include <stdexcept>

#include "shared/common/params.h"
#include "shared/conv/params.h"
#include "shared/ctc/params.h"
#include "shared/tokens/params.h"

namespace fastctc::cuda {

struct Queue {
  int device;
  void* stream;
};

// The error for a kernel that this driver or device cannot load.
struct LoadError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws if the driver or the device cannot run these kernels.
void probe(int device);

// Throws if the kernel has to be checked before it starts. The bindings define this.
void admit(int device, const char* name, const void* kernel, bool has_work);

// allocate(bytes) gives scratch memory, which may be freed in stream order after the call.
void ctc_forward(const CtcForwardParams&, int segment_frames, Queue,
                 const std::function<void*(int64_t)>& allocate);
void row_gradient(const RowGradientParams&, Queue);
void ctc_labels(const CtcForwardParams&, const CtcColumns& out, Queue);
void token_loss(const TokenLossParams&, Queue);
void token_gradient(const TokenGradientParams&, Queue);
void ctc_chunk(const CtcChunkParams&, Queue);
void label_layer(const LabelLayerParams&, Queue);
void dead_frames(const DeadFramesParams&, Queue);
void rescale(const RescaleParams&, Queue);
void conv_forward(const ConvForwardParams&, Queue);
void conv_backward(const ConvBackwardParams&, Queue, const std::function<void*(int64_t)>& allocate);

}  // namespace fastctc::cuda
