// What the kernels of cross-entropy are given. fastctc/_primitives/tokens.py says what they
// compute. Plain data only, as in shared/common/params.h. N is x.batch * x.time.
#pragma once

#include "shared/common/params.h"

namespace fastctc {

// Logits become z = scale * x, and then softcap * tanh(z / softcap) unless softcap is zero.
struct TokenOptions {
  float scale, softcap, smoothing, z_loss;
};

// A token's gradient is dz/dx * (dense * exp(z - top) - smooth * class weight), but at its label
// it is `label`. For the gradient of the statistics, the same four numbers give
// dz/dx * exp(z - top) * (dense + smooth * (z - top)).
struct TokenTerms {
  float top, dense, smooth, label;
};

struct Tokens {
  const int64_t* target;      // (N)
  const bool* mask;           // (N), or null
  const float* token_weight;  // (N), or null
  const float* class_weight;  // (V), or null
  int64_t ignore_index;
};

// Each is (N). All are null, or none.
struct TokenStats {
  float *log_probs, *entropy;
  int64_t* argmax;
  float *logsumexp, *mean_logit;
};

// The upstream gradients of a token's statistics.
struct StatsUpstream {
  float log_prob, logsumexp, entropy;
};

struct TokenLossParams {
  Rows x;
  Tokens tokens;
  TokenOptions options;

  float* loss;        // (N), or null
  float* weight;      // (N), or null
  int32_t* labels;    // (N), or null
  TokenTerms* terms;  // (N), with labels

  TokenStats stats;
  // (N), or null. With it, the terms are those of the statistics' gradient, and not of the loss's.
  const StatsUpstream* stats_upstream;
};

struct TokenGradientParams {
  Rows x;
  Rows grad;                  // may be x
  const int32_t* labels;      // (N)
  const TokenTerms* terms;    // (N)
  const float* class_weight;  // (V), or null
  Upstream upstream;          // (N)
  const float* divisor;       // one number, or null
  TokenOptions options;
  bool of_stats;
};

}  // namespace fastctc
