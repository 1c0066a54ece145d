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
// it is `label`. Terms that are tilted give dz/dx * exp(z - top) * (dense + smooth * (z - top)).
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
struct Pulls {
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
  const Pulls* pulls;  // (N), or null. The terms are then tilted, and not those of the loss.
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
  bool tilted;
};

enum class ChunkMode : int { loss, softmax, gradient, feedback };

// A chunk's rows are aligned to 16 elements, and so is their padding, which may be overwritten.
struct CtcChunkParams {
  Rows logits;       // (1, n, V)
  const void* bias;  // (V) of the same dtype, or null
  void* feedback;    // laid out as logits, or null
  ChunkMode mode;
  const int64_t* rows;  // (n): each row's b * T + t, or null if they follow `first_row`
  int64_t first_row;
  const int32_t* frames;      // (B)
  const float* scale;         // (B)
  const int32_t* columns;     // (B, U)
  const float* label_logits;  // (B, T, U)
  const float* label_stats;   // (B, T, 2)
  const float* posterior;     // (B, T, U)
  Upstream upstream;          // (B)
  float* excess;              // (B, T), or null
  float* scratch;             // (n, U), with feedback
  int64_t time, max_columns;  // T and U
};

struct LabelLayerParams {
  const int32_t* columns;  // (B, U)
  const int32_t* places;   // (B, ..., longest + 1)
  const int32_t* sizes;    // (B)
  Rows weight, bias;       // (1, V, D), and (1, 1, V) or null
  Rows weight_out;         // (B, U, D)
  void* offsets;           // (B, U), of that dtype
  int64_t* targets;        // (B, longest)
  int64_t* sizes_out;      // (B)
  int64_t longest, places_stride;
};

struct DeadFramesParams {
  const int32_t* frames;  // (B)
  Upstream upstream;      // (B)
  Rows fed;               // (B, T, D), or null
  bool* dead;             // (B, T)
  int64_t batch, time;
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
