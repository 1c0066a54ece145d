// What the kernels of a divergence are given. fastctc/_primitives/divergence.py says what they
// compute. Plain data only, as in shared/common/params.h. N is x.batch * x.time.
#pragma once

#include "shared/tokens/params.h"

namespace fastctc {

enum class DivergenceKind : int { forward, reverse, mixed, probabilities };

struct DivergenceOptions {
  DivergenceKind kind;
  float beta;
  float one_minus_beta;  // rounded by itself, since beta may be near 1
  float scale, softcap;
  float teacher_scale, teacher_softcap;
  float floor;
};

struct Normaliser {
  float top, log_sum;
};

struct DivergenceSummary {
  Normaliser student, teacher;
  float loss, drift, pull, pull_below;
};

struct DivergenceRows {
  Rows x;
  Rows teacher;
  const bool* live;           // (N), or null
  const float* class_weight;  // (V), or null
  DivergenceOptions options;
};

struct DivergenceParams {
  DivergenceRows rows;
  DivergenceSummary* summary;  // (N)
  bool with_scan, with_sums;
};

struct HardTerms {
  const int32_t* labels;    // (N), or null if there is no hard loss
  const TokenTerms* terms;  // (N)
  float temperature, hard_weight;
};

struct DivergenceGradientParams {
  DivergenceRows rows;
  const DivergenceSummary* summary;  // (N)
  const float* factor;               // (N)
  float z_loss;
  HardTerms hard;
  Rows grad;  // may be x
};

}  // namespace fastctc
