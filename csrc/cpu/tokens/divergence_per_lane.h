// A divergence of rows that are narrow, or whose classes are not adjacent, with a row to each lane.
#pragma once

#include "shared/tokens/divergence.h"

namespace fastctc::cpu::FASTCTC_ISA {

bool divergence_takes_row_per_lane(const Rows& x);
void divergence_per_lane(const DivergenceParams& p, int threads);
void divergence_gradient_per_lane(const DivergenceGradientParams& p, int threads);

}  // namespace fastctc::cpu::FASTCTC_ISA
