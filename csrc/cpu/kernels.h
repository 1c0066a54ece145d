// The CPU backend's entry points.
#pragma once

#include <functional>

#include "conv_params.h"
#include "head_params.h"
#include "params.h"

namespace fastctc::cpu {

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
  bool (*token_loss)(const TokenLossParams&, int threads);  // whether all labels are valid
  void (*token_gradient)(const TokenGradientParams&, int threads);
  void (*frame_chunk)(const FrameChunkParams&, int threads);
  void (*rescale)(const RescaleParams&, int threads);
};

// The i-th build that this processor can run, or null past the last.
const Kernels* supported_kernels(int i);

// Both return whether all lengths and labels are valid. allocate(bytes) gives scratch memory.
bool ctc_forward(const Kernels&, const CtcForwardParams&, int threads,
                 const std::function<void*(int64_t)>& allocate);
bool ctc_labels(const CtcForwardParams&, const CtcLabels& out);

void ctc_reduce(const CtcForwardParams&, const double* nll, const int32_t* sizes);

// For fresh memory: its first touch costs more in 4 KiB pages than computing what goes there does.
void ask_for_huge_pages(const void* start, int64_t bytes);
void ask_for_huge_pages(const Rows& dense);

}  // namespace fastctc::cpu
