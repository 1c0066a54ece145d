// Weights, divisor and reduction, in one warp: the loss, and its derivative by each sample's nll.
#include "cuda/device.cuh"
#include "cuda/launch.cuh"

namespace fastctc::cuda {
namespace {

struct Params : CtcForwardParams {
  const double* nll;
  const int32_t* sizes;
};

__global__ void __launch_bounds__(kWarp) reduce_kernel(const Params p) {
  const bool mean = p.reduction == Reduction::mean;
  const auto weight = [&](int64_t b) { return p.weight ? double(p.weight[b]) : 1.0; };
  double divisor = p.normalizer ? *p.normalizer : 1.0;
  if (mean && !p.normalizer) {
    divisor = 0;
    for (int64_t b = threadIdx.x; b < p.x.batch; b += kWarp) divisor += weight(b);
    divisor = warp_reduce(divisor, Sum{});
  }
  double total = 0;
  for (int64_t b = threadIdx.x; b < p.x.batch; b += kWarp) {
    const float rounded = float(p.nll[b]);
    const bool dropped = weight(b) == 0 || divisor == 0 || (p.zero_infinity && rounded == INFINITY);
    const double scale = weight(b) / (divisor * (mean ? max(p.sizes[b], 1) : 1));
    const double loss = dropped ? 0 : scale * p.nll[b];
    p.scale[b] = dropped ? 0 : fabsf(rounded) < INFINITY ? float(scale) : NAN;
    if (p.reduction == Reduction::none) p.loss[b] = float(loss);
    if (divisor == 0) p.frames[b] = 0;
    total += loss;
  }
  total = warp_reduce(total, Sum{});
  if (p.reduction != Reduction::none && threadIdx.x == 0) *p.loss = float(total);
}

}  // namespace

void ctc_reduce(const CtcForwardParams& p, const double* nll, const int32_t* sizes, Queue queue) {
  launch("reduction", reduce_kernel, {1, kWarp}, queue, Params{p, nll, sizes});
}

}  // namespace fastctc::cuda
