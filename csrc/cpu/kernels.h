// The CPU backend's entry points.
#pragma once

#include <functional>

#include "shared/align/params.h"
#include "shared/common/params.h"
#include "shared/conv/params.h"
#include "shared/conv/subsample.h"
#include "shared/ctc/params.h"
#include "shared/tokens/divergence.h"
#include "shared/tokens/params.h"
#include "shared/transducer/params.h"

namespace fastctc::cpu {

// `each` and the reduction, in one call.
struct TokenTotalParams {
  TokenLossParams each;
  const float* normalizer;  // one number, or null
  float* loss;              // one number, or null for no reduction
  float* divisor;           // gets the normalizer, or else the total weight; null to divide by 1
};

// `each`, which fills only the losses, and then the gradient in the place of x.
struct TokenChunkParams {
  TokenLossParams each;
  bool with_gradient;
  Upstream upstream;
  const float* divisor;  // one number, or null
};

struct CountTokensParams {
  Tokens tokens;
  int64_t count, classes;
  bool* live;           // (N)
  float* total_weight;  // one number, or null
};

struct TotalParams {
  const float* losses;
  int64_t count;
  const float* divisor;  // one number, or null
  float* total;
};

struct LabelColumnsParams {
  const float* bias;  // (V), or null
  float* offsets;     // (B, U)
  int64_t* targets;   // (B, longest)
  int64_t* sizes;     // (B)
};

// The vector kernels of one instruction set.
struct Kernels {
  const char* name;
  int lanes;
  int64_t (*conv_forward_scratch)(const ConvForwardParams&, int threads);  // in bytes
  void (*conv_forward)(const ConvForwardParams&, void* scratch, int threads);
  int64_t (*conv_backward_scratch)(const ConvBackwardParams&, int threads);
  void (*conv_backward)(const ConvBackwardParams&, void* scratch, int threads);
  void (*row_gradient)(const RowGradientParams&, int threads);
  int64_t (*ctc_lattice_scratch)(const CtcLatticeParams&, int threads);  // in bytes
  void (*ctc_lattice)(const CtcLatticeParams&, void* scratch, int threads);
  bool (*token_total)(const TokenTotalParams&, int threads);  // whether all labels are valid
  void (*token_gradient)(const TokenGradientParams&, int threads);
  void (*token_chunk)(const TokenChunkParams&, int threads);
  void (*divergence)(const DivergenceParams&, int threads);
  void (*divergence_gradient)(const DivergenceGradientParams&, int threads);
  void (*ctc_chunk)(const CtcChunkParams&, int threads);
  void (*rescale)(const RescaleParams&, int threads);
  int64_t (*align_scratch)(const AlignParams&, int threads);  // in bytes
  void (*align)(const AlignParams&, void* scratch, int threads, const bool* stop);
  void (*cell_scores)(const CellScoresParams&, int threads);
  void (*cell_gradient)(const CellGradientParams&, int threads);
  int64_t (*transducer_lattice_scratch)(const TransducerParams&, int threads);
  void (*transducer_lattice)(const TransducerParams&, void* scratch, int threads);
  void (*joiner_rows)(const JoinerRowsParams&, int threads);
  int64_t (*joiner_scores_scratch)(const JoinerScoresParams&, int threads);
  void (*joiner_scores)(const JoinerScoresParams&, void* scratch, int threads);
  void (*joiner_gradient)(const JoinerGradientParams&, int threads);
  int64_t (*subsample_forward_scratch)(const SubsampleForwardParams&, int threads);
  void (*subsample_forward)(const SubsampleForwardParams&, void* scratch, int threads);
  int64_t (*subsample_backward_scratch)(const SubsampleBackwardParams&, int threads);
  void (*subsample_backward)(const SubsampleBackwardParams&, void* scratch, int threads);
};

// The i-th build that this processor can run, or null past the last.
const Kernels* supported_kernels(int i);

// Runs long work, which it may ask to stop before it throws.
using Interruptible = void(const std::function<void(const bool* stop)>& work);

// These return whether all lengths and labels are valid. allocate(bytes) gives scratch memory.
bool ctc_forward(const Kernels&, const CtcForwardParams&, int threads,
                 const std::function<void*(int64_t)>& allocate, Interruptible run);
bool ctc_labels(const CtcForwardParams&, const CtcColumns& out, int planes = 1);
bool label_columns(const CtcForwardParams&, const LabelColumnsParams&);

// How many tokens count, or -1 if a label is out of range.
int64_t count_tokens(const CountTokensParams&);

// The losses' sum over the divisor, or zero where that is.
void total(const TotalParams&);

void ctc_reduce(const CtcForwardParams&, const double* nll, const int32_t* sizes);

// For fresh memory: its first touch costs more in 4 KiB pages than computing what goes there does.
void ask_for_huge_pages(const void* start, int64_t bytes);
void ask_for_huge_pages(const Rows& dense);

}  // namespace fastctc::cpu
