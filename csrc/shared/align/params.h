// What forced alignment's kernel is given. fastctc/_primitives/align.py says what it computes.
// Plain data only, as in shared/common/params.h.
#pragma once

#include "shared/common/params.h"

namespace fastctc {

struct AlignParams {
  Rows x;
  const int64_t* targets;         // (B, target_width)
  const int64_t* input_lengths;   // (B)
  const int64_t* target_lengths;  // (B)
  int64_t blank, longest;
  bool from_logits;
  int64_t target_width;
  bool has_wildcard;
  int64_t wildcard;

  int64_t* labels;  // (B, T)
  float* scores;    // (B, T)
  bool* found;      // (B)
};

}  // namespace fastctc
