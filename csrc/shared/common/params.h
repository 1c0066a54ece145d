// What the kernels are given: pointers, shapes and strides. fastctc/_primitives says what each
// primitive computes. Arrays are contiguous unless they come with strides, which count elements.
//
// Plain data only: a function defined here would be shared between the instruction sets' builds.
#pragma once

#include <cstdint>

namespace fastctc {

enum class Dtype : int { float32, bfloat16, float16 };
enum class DenseFrames : int { none, all, normalised };

// A frame is normalised if its probabilities add up to 1 within this.
constexpr float kNormalisedWithin = 1.0f / 32;

constexpr double kLog2E = 1.4426950408889634;
constexpr double kLn2 = 0.6931471805599453;

// A (B, T, V) tensor.
struct Rows {
  void* data;
  Dtype dtype;
  int64_t batch, time, width;
  int64_t stride_b, stride_t, stride_v;
};

// The upstream gradient of each sample or token. Without data, it is 1.
struct Upstream {
  const float* data;
  int64_t stride;
};

struct RowStatsParams {
  Rows x;
  const int32_t* frames;  // (B)
  float* stats;           // (B, T, 2)
};

struct RowGradientParams {
  Rows x;
  Rows grad;               // stride_v is 1
  const float* stats;      // (B, T, 2), or null where x is not logits
  const int32_t* frames;   // (B)
  const float* scale;      // (B)
  Upstream upstream;       // (B), with data
  const int32_t* columns;  // (B, U)
  const float* posterior;  // (B, T, U)
  DenseFrames dense;
  int64_t max_columns;  // U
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
