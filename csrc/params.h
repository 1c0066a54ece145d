// What the kernels are given: pointers, shapes and strides. fastctc/_primitives says what each
// primitive computes. Arrays are contiguous unless they come with strides, which count elements.
//
// Plain data only: a function defined here would be shared between the instruction sets' builds.
#pragma once

#include <cstdint>

namespace fastctc {

enum class Dtype : int { float32, bfloat16, float16 };
enum class Reduction : int { none, sum, mean };
enum class DenseFrames : int { none, all, normalised };

// A frame is normalised if its probabilities add up to 1 within this.
constexpr float kNormalisedWithin = 1.0f / 32;

// The lattice's exponents stop at kZero, which stands for probability zero; three of them add
// without wrapping. Sums can lift a zero by log2(3) a frame, 2^25 in all, so it stays far below
// kImpossible, under which a total counts as zero.
constexpr int32_t kZero = -(1 << 29);
constexpr int32_t kImpossible = -(1 << 28);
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

struct CtcForwardParams {
  Rows x;
  const int64_t* targets;  // (B, target_width) if padded, else (target_width)
  int64_t target_width;
  bool padded;
  const int64_t* input_lengths;   // (B)
  const int64_t* target_lengths;  // (B)
  const float* weight;            // (B), or null
  const float* normalizer;        // one number, or null
  int64_t blank, longest;
  Reduction reduction;
  bool zero_infinity;

  float* loss;          // (B) for Reduction::none, else one number
  float* scale;         // (B)
  int32_t* frames;      // (B)
  float* stats;         // (B, T, 2), or null where x is normalised already
  int32_t* columns;     // (B, U)
  float* posterior;     // (B, T, U), or null where no gradient is needed
  int64_t max_columns;  // U
};

// On a GPU a sample's `places` has four planes of longest + 1, over its "positions": the sequence
// of blank, label 0, label 1, ... The second and third chain the positions of each column.
enum Plane { kColumnOfPosition, kNextPosition, kFirstPositionOfColumn, kLabelOfPosition, kPlanes };

// A batch's targets, ready for the lattice.
struct CtcLabels {
  int32_t* frames;   // (B)
  int32_t* sizes;    // (B): target lengths; 0 for a masked sample, -1 for one with a bad value
  int32_t* columns;  // (B, U)
  int32_t* places;   // (B, ..., longest + 1): first, the column of each of blank, label 0, ...
  int64_t max_columns, longest;
};

struct CtcLatticeParams {
  Rows x;
  CtcLabels labels;
  float* stats;      // (B, T, 2), or null where x is normalised already
  double* nll;       // (B)
  float* posterior;  // (B, T, U), or null where no gradient is needed
  const bool* stop;  // on a CPU: another thread may set it, to give up the results
};

}  // namespace fastctc
