#include "cpu/instruction_set.h"

#define FASTCTC_QUOTE(name) #name
#define FASTCTC_NAME(name) FASTCTC_QUOTE(name)

namespace fastctc::cpu::FASTCTC_ISA {

const Kernels kernels = {FASTCTC_NAME(FASTCTC_ISA),
                         FASTCTC_LANES,
                         conv_forward_scratch,
                         conv_forward,
                         conv_backward_scratch,
                         conv_backward,
                         row_gradient,
                         ctc_lattice_scratch,
                         ctc_lattice,
                         token_total,
                         token_gradient,
                         token_chunk,
                         divergence,
                         divergence_gradient,
                         ctc_chunk,
                         rescale,
                         align_scratch,
                         align,
                         cell_scores,
                         cell_gradient,
                         transducer_lattice_scratch,
                         transducer_lattice,
                         joiner_rows,
                         joiner_scores_scratch,
                         joiner_scores,
                         joiner_gradient,
                         subsample_forward_scratch,
                         subsample_forward,
                         subsample_backward_scratch,
                         subsample_backward};

}  // namespace fastctc::cpu::FASTCTC_ISA
