// What a transducer's kernels are given. cells.py, transducer.py and joiner.py in
// fastctc/_primitives say what they compute. Plain data only, as in shared/common/params.h.
#pragma once

#include "shared/common/params.h"

namespace fastctc {

// A cell's scores or terms start with these, and its durations' follow.
enum CellField : int { kBlankField, kLabelField, kTopField, kRestField, kTokenFields };
constexpr int kMaxDurations = 32;

// The cells of a padded batch, and which of them count.
struct CellGrid {
  int64_t batch, time, states;  // B, T and S
  const int32_t* frames;        // (B)
  const int32_t* sizes;         // (B)
  const int32_t* labels;        // (B, S)
};

struct CellRowsParams {
  CellGrid grid;
  Rows x;                // the first sample's (T, S, V), or a chunk as (1, n, V)
  int64_t stride_b;      // from one sample to the next
  const int64_t* cells;  // (n) for a chunk, or else null
  int64_t blank;
  int durations;  // D
  bool from_logits;
};

struct CellScoresParams {
  CellRowsParams rows;
  float* scores;  // (B, T, S, 4 + D)
};

struct CellGradientParams {
  CellRowsParams rows;
  const float* terms;   // (B, T, S, 4 + D)
  const float* factor;  // (B)
  float clamp;
  void* grad;  // contiguous, or a chunk's x
};

struct Durations {
  int count;  // D
  int32_t frames[kMaxDurations];
};

struct TransducerParams {
  CellGrid grid;
  const float* scores;  // (B, T, S, 4 + D)
  int64_t blank;
  Durations durations;
  bool from_logits;
  double sigma, delay_penalty, fastemit_lambda;
  float* nll;     // (B)
  float* shares;  // (B, T, S), or null
  float* terms;   // `scores`, or null
};

enum class JoinerActivation : int { none, relu, leaky_relu, tanh, sigmoid };
constexpr float kLeakySlope = 0.01f;

struct JoinerParams {
  CellGrid grid;
  const float* encoder;    // (B, T, H)
  const float* predictor;  // (B, S, H)
  int64_t width;           // H
  JoinerActivation activation;
  const int64_t* seed;  // one number, or null for no dropout
  int32_t threshold;    // dropout keeps the draws from this one up
  float kept_scale;
};

struct JoinerRowsParams {
  JoinerParams joiner;
  const int64_t* cells;  // (n)
  Rows out;              // (1, n, H)
};

struct JoinerScoresParams {
  JoinerParams joiner;
  const int32_t* columns;  // (B, C)
  int64_t max_columns;     // C
  Rows weight;             // (1, V, H)
  const float* bias;       // (V), or null
  int durations;           // D
  float* scores;           // (B, T, S, 4 + D)
};

struct JoinerGradientParams {
  JoinerParams joiner;
  const int64_t* cells;   // (n)
  int64_t count;          // n
  const float* upstream;  // (n, H)
  float* by_encoder;      // (B, T, H)
  float* by_predictor;    // (B, S, H)
};

}  // namespace fastctc
