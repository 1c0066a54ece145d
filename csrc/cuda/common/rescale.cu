// A gradient formed in the forward pass, times the upstream gradient: one read and one write, or
// neither where it stays in place and the factor is 1.
#include "cuda/common/device.cuh"
#include "cuda/common/launch.cuh"

namespace fastctc::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 16;
constexpr int64_t kTile = kThreads * kInFlight;
constexpr int64_t kMaxBlocks = 2048;  // enough to fill a GPU, and few to start for nothing

template <class From, class To>
__global__ void __launch_bounds__(kThreads) rescale_kernel(const RescaleParams p) {
  const float factor = *p.factor;
  if (p.to == p.from && factor == 1) return;
  const From* from = static_cast<const From*>(p.from);
  To* to = static_cast<To*>(p.to);
  for (int64_t i = blockIdx.x * kTile + threadIdx.x; i < p.count; i += gridDim.x * kTile) {
    float values[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      values[k] = factor != 0 && i + k * kThreads < p.count ? widen(from[i + k * kThreads]) : 0.0f;
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (i + k * kThreads < p.count) assign(to[i + k * kThreads], values[k] * factor);
    }
  }
}

}  // namespace

void rescale(const RescaleParams& p, Queue queue) {
  use_device(queue.device);
  const Shape shape{clamp<int64_t>(ceil_div(p.count, kTile), 0, kMaxBlocks), kThreads};
  with_element(p.from_dtype, [&](auto from) {
    with_element(p.to_dtype, [&](auto to) {
      launch("rescaling", rescale_kernel<decltype(from), decltype(to)>, shape, queue, p);
    });
  });
}

}  // namespace fastctc::cuda
