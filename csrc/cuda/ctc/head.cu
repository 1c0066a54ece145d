// The small steps of a fused CTC head, which cost little more than their launch.
#include "cuda/common/device.cuh"
#include "cuda/common/launch.cuh"

namespace fastctc::cuda {
namespace {

constexpr int kThreads = 256;

__device__ float element(const Rows& rows, int64_t b, int64_t t, int64_t v) {
  const int64_t at = v * rows.stride_v;
  if (rows.dtype == Dtype::bfloat16) return widen(row_at<__nv_bfloat16>(rows, b, t)[at]);
  if (rows.dtype == Dtype::float16) return widen(row_at<__half>(rows, b, t)[at]);
  return row_at<float>(rows, b, t)[at];
}

// A block for each column. A sample's first also takes its target.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) label_layer_kernel(const LabelLayerParams p) {
  const int max_columns = p.weight_out.time;
  const int64_t i = blockIdx.x, b = i / max_columns, u = i % max_columns;
  const int64_t column = p.columns[i], row = column < 0 ? p.weight.time - 1 : column;
  T* out = row_at<T>(p.weight_out, b, u);
  for (int64_t d = threadIdx.x; d < p.weight.width; d += kThreads) {
    assign(out[d], element(p.weight, 0, row, d));
  }
  if (threadIdx.x == 0) {
    const float offset = p.bias.data ? element(p.bias, 0, 0, row) : 0.0f;
    assign(static_cast<T*>(p.offsets)[i], column < 0 ? -INFINITY : offset);
  }
  if (u > 0) return;
  if (threadIdx.x == 0) p.sizes_out[b] = p.sizes[b];
  for (int64_t j = threadIdx.x; j < p.longest; j += kThreads) {
    p.targets[b * p.longest + j] = clamp(p.places[b * p.places_stride + 1 + j], 0, max_columns - 1);
  }
}

// A warp for each frame.
__global__ void __launch_bounds__(kThreads) dead_frames_kernel(const DeadFramesParams p) {
  const int64_t i = int64_t{blockIdx.x} * (kThreads / kWarp) + threadIdx.x / kWarp;
  const int64_t b = i / p.time, t = i % p.time;
  if (b >= p.batch) return;
  const Upstream& upstream = p.upstream;
  bool live = t < p.frames[b] && (!upstream.data || upstream.data[b * upstream.stride] != 0);
  for (int64_t d = threadIdx.x % kWarp; !live && d < p.fed.width; d += kWarp) {
    live = element(p.fed, b, t, d) != 0;
  }
  const bool dead = __ballot_sync(kAllLanes, live) == 0;
  if (threadIdx.x % kWarp == 0) p.dead[i] = dead;
}

}  // namespace

void label_layer(const LabelLayerParams& p, Queue queue) {
  use_device(queue.device);
  const Shape shape{p.weight_out.batch * p.weight_out.time, kThreads};
  with_element(p.weight_out.dtype, [&](auto element) {
    launch("label columns", label_layer_kernel<decltype(element)>, shape, queue, p);
  });
}

void dead_frames(const DeadFramesParams& p, Queue queue) {
  use_device(queue.device);
  const Shape shape{ceil_div(p.batch * p.time, kThreads / kWarp), kThreads};
  launch("frames without a gradient", dead_frames_kernel, shape, queue, p);
}

}  // namespace fastctc::cuda
