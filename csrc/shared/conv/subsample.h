// What the subsampling's kernels are given. fastctc/_primitives/subsample.py says what they
// compute. Plain data only, as in shared/common/params.h.
#pragma once

#include "shared/common/params.h"

namespace fastctc {

enum class SubsampleActivation : int { relu, silu };

struct SubsampleParams {
  const float* image;      // (B, 4T' + 3, 4F' + 3)
  const float* filters;    // (20, C)
  const int64_t* lengths;  // (B), or null
  int64_t batch, out_time, out_bins, channels;
  int64_t time, bins, left;
  SubsampleActivation activation;
};

struct SubsampleForwardParams {
  SubsampleParams problem;
  Rows out;  // (B, T' F', C)
};

struct SubsampleBackwardParams {
  SubsampleParams problem;
  Rows upstream;      // (B, T' F', C)
  float* by_filters;  // (20, C)
  float* by_patches;  // (B, 2T' + 1, 2F' + 1, 9), or null
};

}  // namespace fastctc
