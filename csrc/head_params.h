// Parameters of the kernels of cross-entropy and of the fused output layers, in the manner of
// params.h. fastctc/backends/heads.py says what each computes. N is x.batch * x.time.
#pragma once

#include "params.h"

namespace fastctc {

// Logits become z = scale * x, and then softcap * tanh(z / softcap) unless softcap is zero.
struct TokenOptions {
  float scale, softcap, smoothing, z_loss;
};

// A token's gradient is dz/dx * (dense * exp(z - top) - smooth * class weight), but at its label
// it is `label`.
struct TokenTerms {
  float top, dense, smooth, label;
};

struct TokenLossParams {
  Rows x;
  const int64_t* target;      // (N)
  const bool* mask;           // (N), or null
  const float* token_weight;  // (N), or null
  const float* class_weight;  // (V), or null
  int64_t ignore_index;
  TokenOptions options;

  float* loss;        // (N)
  float* weight;      // (N)
  int32_t* labels;    // (N)
  TokenTerms* terms;  // (N)
};

struct TokenGradientParams {
  Rows x;
  Rows grad;                  // may be x
  const int32_t* labels;      // (N)
  const TokenTerms* terms;    // (N)
  const float* class_weight;  // (V), or null
  const float* upstream;      // (N)
  int64_t upstream_stride;
  const float* divisor;  // one number, or null
  TokenOptions options;
};

enum class FrameMode : int { loss, softmax, gradient, feedback };

// A chunk's rows are aligned to 16 elements, and so is their padding, which may be overwritten.
struct FrameChunkParams {
  Rows logits;     // (1, n, V)
  void* feedback;  // laid out as logits, or null
  FrameMode mode;
  const int64_t* frames;  // (n): each row's b * time + t
  int64_t time;
  const float* factor;        // (B, T)
  const int32_t* columns;     // (B, U)
  const float* label_logits;  // (B, T, U)
  const float* posterior;     // (B, T, U)
  int64_t max_columns;        // U
  const float* label_stats;   // (B, T, 2), or null
  float* excess;              // (B, T), or null
  float* scratch;             // (n, U), with feedback
};

struct RescaleParams {
  const void* from;
  Dtype from_dtype;
  void* to;  // may be `from`
  Dtype to_dtype;
  int64_t count;
  const float* factor;  // one number
};

}  // namespace fastctc
