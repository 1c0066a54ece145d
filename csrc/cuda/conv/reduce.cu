// Adds up the partial sums of all the parameters' gradients, in a fixed order and in one launch. A
// block takes a piece of one line. If there are many groups, its warps share them.
#include "cuda/common/device.cuh"
#include "cuda/conv/launchers.cuh"

namespace fastctc::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kFewGroups = 16;

struct PartialsParams {
  Partials from;
  Parameter norm_weight, norm_bias, bias, weight;
  int64_t width;
};

template <int Piece>
__global__ void __launch_bounds__(kThreads) partials_kernel(const PartialsParams p) {
  constexpr int kTeams = kThreads / Piece;
  const int lines = p.from.lines, line = blockIdx.x % lines, tap = line - Partials::kFirstTap;
  const Parameter to = line == Partials::kNormWeight ? p.norm_weight
                       : line == Partials::kNormBias ? p.norm_bias
                       : line == Partials::kBias     ? p.bias
                                                     : p.weight;
  if (!to.data) return;

  const int64_t c = int64_t{blockIdx.x / lines} * Piece + threadIdx.x % Piece;
  float sum = 0;
  if (c < p.width) {
    const int team = kTeams > 1 ? threadIdx.x / Piece : 0;
    const int64_t step = kTeams * lines * p.width;
    int64_t at = (team * lines + line) * p.width + c;
#pragma unroll 4
    for (int group = team; group < p.from.groups; group += kTeams, at += step) {
      sum += p.from.data[at];
    }
  }
  if constexpr (kTeams > 1) {
    shared<float>()[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= Piece) return;
    for (int i = Piece; i < kThreads; i += Piece) sum += shared<float>()[threadIdx.x + i];
  }
  if (c >= p.width) return;

  const int64_t at = tap < 0 ? c : c * (lines - Partials::kFirstTap) + tap;
  if (to.dtype == Dtype::float32) assign(static_cast<float*>(to.data)[at], sum);
  if (to.dtype == Dtype::float16) assign(static_cast<__half*>(to.data)[at], sum);
  if (to.dtype == Dtype::bfloat16) assign(static_cast<__nv_bfloat16*>(to.data)[at], sum);
}

}  // namespace

void add_partials(const ConvBackwardParams& p, Partials partials, Queue queue) {
  const int64_t width = p.conv.x.width;
  const bool few = partials.groups <= kFewGroups;
  const Shape shape{ceil_div(width, few ? kThreads : kWarp) * partials.lines, kThreads,
                    kThreads * sizeof(float)};
  launch("parameter gradients", few ? partials_kernel<kThreads> : partials_kernel<kWarp>, shape,
         queue,
         PartialsParams{partials, p.grad_norm_weight, p.grad_norm_bias, p.grad_bias, p.grad_weight,
                        width});
}

}  // namespace fastctc::cuda
