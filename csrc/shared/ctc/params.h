// What CTC's kernels are given, and those of its fused heads. fastctc/_primitives says what they
// compute. Plain data only, as in shared/common/params.h.
#pragma once

#include "shared/common/params.h"

namespace fastctc {

enum class Reduction : int { none, sum, mean };

// The lattice's exponents stop at kZero, which stands for probability zero; three of them add
// without wrapping. Sums can lift a zero by log2(3) a frame, 2^25 in all, so it stays far below
// kImpossible, under which a total counts as zero.
constexpr int32_t kZero = -(1 << 29);
constexpr int32_t kImpossible = -(1 << 28);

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
struct CtcColumns {
  int32_t* frames;   // (B)
  int32_t* sizes;    // (B): target lengths; 0 for a masked sample, -1 for one with a bad value
  int32_t* columns;  // (B, U)
  int32_t* places;   // (B, ..., longest + 1): first, the column of each of blank, label 0, ...
  int64_t max_columns, longest;
};

struct CtcLatticeParams {
  Rows x;
  CtcColumns labels;
  float* stats;      // (B, T, 2), or null where x is normalised already
  double* nll;       // (B)
  float* posterior;  // (B, T, U), or null where no gradient is needed
  const bool* stop;  // on a CPU: another thread may set it, to give up the results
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

}  // namespace fastctc
