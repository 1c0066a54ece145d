// Adds up the partial sums of all the parameters' gradients, in a fixed order and in one launch. A
// block takes a warp's width of one line, and its warps share the groups.
#include "cuda/conv.cuh"

namespace fastctc::cuda {
namespace {

constexpr int kThreads = 128;

struct PartialsParams {
  Partials conv, norm;
  Parameter bias, weight, norm_weight, norm_bias;
  int64_t width;
};

__global__ void __launch_bounds__(kThreads) partials_kernel(const PartialsParams p) {
  const int lines = p.conv.lines + p.norm.lines, index = blockIdx.x % lines;
  const bool of_norm = index >= p.conv.lines;
  const Partials from = of_norm ? p.norm : p.conv;
  const int line = of_norm ? index - p.conv.lines : index;
  const Parameter to = of_norm ? (line ? p.norm_bias : p.norm_weight) : (line ? p.weight : p.bias);
  if (!to.data) return;

  const int64_t c = int64_t{blockIdx.x / lines} * kWarp + threadIdx.x % kWarp;
  float sum = 0;
  if (c < p.width) {
#pragma unroll 8
    for (int64_t group = threadIdx.x / kWarp; group < from.groups; group += kThreads / kWarp) {
      sum += from.data[(group * from.lines + line) * p.width + c];
    }
  }
  shared<float>()[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarp || c >= p.width) return;
  for (int i = kWarp; i < kThreads; i += kWarp) sum += shared<float>()[threadIdx.x + i];

  const int64_t at = of_norm || line == 0 ? c : c * (from.lines - 1) + line - 1;
  if (to.dtype == Dtype::float32) assign(static_cast<float*>(to.data)[at], sum);
  if (to.dtype == Dtype::float16) assign(static_cast<__half*>(to.data)[at], sum);
  if (to.dtype == Dtype::bfloat16) assign(static_cast<__nv_bfloat16*>(to.data)[at], sum);
}

}  // namespace

void add_partials(const ConvBackwardParams& p, Partials conv, Partials norm, Queue queue) {
  const int64_t width = p.conv.x.width;
  const Shape shape{ceil_div(width, kWarp) * (conv.lines + norm.lines), kThreads,
                    kThreads * sizeof(float)};
  launch("parameter gradients", partials_kernel, shape, queue,
         PartialsParams{conv, norm, p.grad_bias, p.grad_weight, p.grad_norm_weight,
                        p.grad_norm_bias, width});
}

}  // namespace fastctc::cuda
