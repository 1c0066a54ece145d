// The lattices of many short samples, with a sample in each lane.
#pragma once

#include "shared/ctc/params.h"

namespace fastctc::cpu::FASTCTC_ISA {

bool takes_sample_per_lane(const CtcLatticeParams&);
int64_t sample_per_lane_scratch(const CtcLatticeParams&, int threads);
void sample_per_lane(const CtcLatticeParams&, void* scratch, int threads);

}  // namespace fastctc::cpu::FASTCTC_ISA
