// Parameters of the kernels of cross-entropy and of the fused output layers, in the manner of
// params.h. fastctc/_primitives says what each computes. N is x.batch * x.time.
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

struct Tokens {
  const int64_t* target;      // (N)
  const bool* mask;           // (N), or null
  const float* token_weight;  // (N), or null
  const float* class_weight;  // (V), or null
  int64_t ignore_index;
};

struct TokenLossParams {
  Rows x;
  Tokens tokens;
  TokenOptions options;

  float* loss;        // (N), or null
  float* weight;      // (N), or null
  int32_t* labels;    // (N), or null
  TokenTerms* terms;  // (N), with labels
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
};

enum class ChunkMode : int { loss, softmax, gradient, feedback };

// A chunk's rows are aligned to 16 elements, and so is their padding, which may be overwritten.
struct CtcChunkParams {
  Rows logits;     // (1, n, V)
  void* feedback;  // laid out as logits, or null
  ChunkMode mode;
  const int64_t* rows;        // (n): each row's b * T + t
  const int32_t* frames;      // (B)
  const float* scale;         // (B)
  const int32_t* columns;     // (B, U)
  const float* label_logits;  // (B, T, U)
  const float* posterior;     // (B, T, U)
  Upstream upstream;          // (B)
  const float* label_stats;   // (B, T, 2), or null
  float* excess;              // (B, T), or null
  float* scratch;             // (n, U), with feedback
  int64_t time, max_columns;  // T and U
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
