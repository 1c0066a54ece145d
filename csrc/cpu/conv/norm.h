// The passes of the convolution's layer norm that need whole frames.
#pragma once

#include "shared/common/arena.h"
#include "shared/conv/params.h"

namespace fastctc::cpu::FASTCTC_ISA {

struct NormScratch {
  int64_t pitch, groups;
  float* rows;    // a few of `pitch` for each thread
  float* weight;  // (pitch)
  float* sums;    // (groups, 2, pitch): each group of frames' share of the parameters' gradients

  NormScratch(const Rows& x, int threads, bool backward, Arena&);
};

void norm_stats(const ConvParams&, const NormScratch&, int threads);

// Takes `dn`, the gradient of the norm's result, to x and the norm's parameters. It may be grad_x.
void norm_backward(const ConvBackwardParams&, const Rows& dn, const NormScratch&, int threads);

}  // namespace fastctc::cpu::FASTCTC_ISA
