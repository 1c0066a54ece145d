// Weights, divisor and reduction, in one warp: the loss, and its derivative by each sample's nll.
#pragma once

#include "cuda/common/device.cuh"
#include "shared/ctc/params.h"

namespace fastctc::cuda {

// For the first warp of a block. It writes nothing that the lattice's kernels read.
__device__ inline void reduce(const CtcForwardParams& p, const CtcColumns& labels,
                              const double* nll) {
  const bool mean = p.reduction == Reduction::mean;
  const auto weight = [&](int64_t b) { return p.weight ? double(p.weight[b]) : 1.0; };
  double divisor = p.normalizer ? *p.normalizer : 1.0;
  if (mean && !p.normalizer) {
    divisor = 0;
    for (int64_t b = threadIdx.x; b < p.x.batch; b += kWarp) divisor += fabs(weight(b));
    divisor = warp_reduce(divisor, Sum{});
  }
  double total = 0;
  for (int64_t b = threadIdx.x; b < p.x.batch; b += kWarp) {
    const float rounded = float(nll[b]);
    const bool dropped = weight(b) == 0 || divisor == 0 || (p.zero_infinity && rounded == INFINITY);
    const double scale = weight(b) / (divisor * (mean ? max(labels.sizes[b], 1) : 1));
    const double loss = dropped ? 0 : scale * nll[b];
    p.scale[b] = dropped ? 0 : fabsf(rounded) < INFINITY ? float(scale) : NAN;
    if (p.reduction == Reduction::none) p.loss[b] = float(loss);
    p.frames[b] = divisor == 0 ? 0 : labels.frames[b];
    total += loss;
  }
  total = warp_reduce(total, Sum{});
  if (p.reduction != Reduction::none && threadIdx.x == 0) *p.loss = float(total);
}

}  // namespace fastctc::cuda
