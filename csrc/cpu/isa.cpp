#include "cpu/isa.h"

#define FASTCTC_QUOTE(name) #name
#define FASTCTC_NAME(name) FASTCTC_QUOTE(name)

namespace fastctc::cpu::FASTCTC_ISA {

const Kernels kernels = {FASTCTC_NAME(FASTCTC_ISA),
                         FASTCTC_LANES,
                         row_stats,
                         row_gradient,
                         ctc_lattice_scratch,
                         ctc_lattice,
                         token_loss,
                         token_gradient,
                         frame_chunk,
                         rescale};

}  // namespace fastctc::cpu::FASTCTC_ISA
