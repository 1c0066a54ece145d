// What the convolution's kernels are given. fastctc/_primitives/conv.py says what they compute.
// Plain data only, as in shared/common/params.h. Whatever is absent or not needed has null data.
#pragma once

#include "shared/common/dropout.h"
#include "shared/common/params.h"

namespace fastctc {

enum class Activation : int { none, gelu, silu, sigmoid };

constexpr int kMaxTaps = 255;

// For x >= 0, the normal distribution's tail is exp(-x^2 / 2) * (c0 t + c1 t^2 + ... + c6 t^7) with
// t = 1 / (1 + kTailRate x). This minimax fit's relative error is below 2e-7 * (1 + x^2 / 9).
constexpr float kTailRate = 0.259375f;
constexpr float kTail0 = 0.103185037f, kTail1 = 0.107963162f, kTail2 = 0.0679683125f,
                kTail3 = 0.17941385f, kTail4 = -0.124373662f, kTail5 = 0.241630876f,
                kTail6 = -0.075787674f;
constexpr float kNormalPeak = 0.39894228f;  // 1 / sqrt(2 pi)

// A contiguous parameter, or its gradient.
struct Parameter {
  void* data;
  Dtype dtype;
};

struct ConvParams {
  Rows x, gate;                      // (B, T, C)
  Parameter norm_weight, norm_bias;  // (C)
  Parameter weight;                  // (C, K)
  Parameter bias;                    // (C)
  const int64_t* lengths;            // (B)
  const int64_t* seed;               // one number
  int taps, left;
  bool residual;
  Activation activation;
  float eps;
  int32_t threshold;  // dropout keeps the draws from this one up
  float kept_scale;
  float* stats;            // (B, T, 2), with a norm; forward writes them
  Rows input_gate;         // (B, T, C)
  Rows initial_state;      // (B, left, C)
  const int64_t* seq_idx;  // (B, T)
  Activation input_activation, output_activation;
  bool full_output;
};

struct ConvForwardParams {
  ConvParams conv;
  Rows out;  // contiguous
  int64_t* lengths_copy;
};

struct ConvBackwardParams {
  ConvParams conv;
  Rows upstream;
  Rows grad_x, grad_gate;  // stride_v is 1
  Parameter grad_norm_weight, grad_norm_bias, grad_weight, grad_bias;
  Rows grad_input_gate;     // stride_v is 1
  Rows grad_initial_state;  // contiguous, and zero so far
};

}  // namespace fastctc
