// The kernels that are compiled once per instruction set, each time in its own namespace.
//
// These sources call no inline function from outside that namespace, not even std::min: the linker
// keeps one copy of such a function, which could be the one with instructions the processor lacks.
#pragma once

#include "cpu/kernels.h"

namespace fastctc::cpu::FASTCTC_ISA {

int64_t conv_forward_scratch(const ConvForwardParams&, int threads);
void conv_forward(const ConvForwardParams&, void* scratch, int threads);
int64_t conv_backward_scratch(const ConvBackwardParams&, int threads);
void conv_backward(const ConvBackwardParams&, void* scratch, int threads);
bool stats_take_row_per_lane(const Rows&);  // whether `row_stats` takes a row to each lane
void sample_stats(const RowStatsParams&, int64_t b, int64_t begin, int64_t end);  // only then
void row_stats(const RowStatsParams&, int threads);
void row_gradient(const RowGradientParams&, int threads);
int64_t ctc_lattice_scratch(const CtcLatticeParams&, int threads);
void ctc_lattice(const CtcLatticeParams&, void* scratch, int threads);
bool token_total(const TokenTotalParams&, int threads);
void token_gradient(const TokenGradientParams&, int threads);
void token_chunk(const TokenChunkParams&, int threads);
void ctc_chunk(const CtcChunkParams&, int threads);
void rescale(const RescaleParams&, int threads);
int64_t align_scratch(const AlignParams&, int threads);
void align(const AlignParams&, void* scratch, int threads, const bool* stop);
void divergence(const DivergenceParams&, int threads);
void divergence_gradient(const DivergenceGradientParams&, int threads);
void cell_scores(const CellScoresParams&, int threads);
void cell_gradient(const CellGradientParams&, int threads);
int64_t transducer_lattice_scratch(const TransducerParams&, int threads);
void transducer_lattice(const TransducerParams&, void* scratch, int threads);
void joiner_rows(const JoinerRowsParams&, int threads);
int64_t joiner_scores_scratch(const JoinerScoresParams&, int threads);
void joiner_scores(const JoinerScoresParams&, void* scratch, int threads);
void joiner_gradient(const JoinerGradientParams&, int threads);
int64_t subsample_forward_scratch(const SubsampleForwardParams&, int threads);
void subsample_forward(const SubsampleForwardParams&, void* scratch, int threads);
int64_t subsample_backward_scratch(const SubsampleBackwardParams&, int threads);
void subsample_backward(const SubsampleBackwardParams&, void* scratch, int threads);

extern const Kernels kernels;

}  // namespace fastctc::cpu::FASTCTC_ISA
