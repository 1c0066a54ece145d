// Weights, divisor and reduction: the loss, and its derivative by each sample's nll.
#include <algorithm>
#include <cmath>

#include "cpu/kernels.h"

namespace fastctc::cpu {

void ctc_reduce(const CtcForwardParams& p, const double* nll, const int32_t* sizes) {
  const bool mean = p.reduction == Reduction::mean;
  const auto weight = [&](int64_t b) { return p.weight ? double(p.weight[b]) : 1.0; };
  double divisor = p.normalizer ? *p.normalizer : mean ? 0.0 : 1.0;
  for (int64_t b = 0; mean && !p.normalizer && b < p.x.batch; ++b) divisor += std::abs(weight(b));

  double total = 0;
  for (int64_t b = 0; b < p.x.batch; ++b) {
    const float rounded = float(nll[b]);
    const bool dropped = weight(b) == 0 || divisor == 0 || (p.zero_infinity && rounded == INFINITY);
    const double scale = weight(b) / (divisor * (mean ? std::max(sizes[b], 1) : 1));
    const double loss = dropped ? 0 : scale * nll[b];
    p.scale[b] = dropped ? 0 : std::isfinite(rounded) ? float(scale) : NAN;
    if (p.reduction == Reduction::none) p.loss[b] = float(loss);
    if (divisor == 0) p.frames[b] = 0;
    total += loss;
  }
  if (p.reduction != Reduction::none) *p.loss = float(total);
}

}  // namespace fastctc::cpu
