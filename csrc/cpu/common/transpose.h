// A square of vectors, transposed in registers.
#pragma once

#include "cpu/common/simd.h"

namespace fastctc::cpu::FASTCTC_ISA {

template <int Distance, bool kUpper>
constexpr int exchanged(int i) {
  return i & Distance ? kLanes + i - (kUpper ? 0 : Distance) : i + (kUpper ? Distance : 0);
}

template <int Distance = kLanes / 2>
FASTCTC_INLINE void transpose(Floats (&square)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i & Distance) continue;
    const Floats a = square[i], b = square[i + Distance];
    square[i] = shuffle<exchanged<Distance, false>>(a, b);
    square[i + Distance] = shuffle<exchanged<Distance, true>>(a, b);
  }
  if constexpr (Distance > 1) transpose<Distance / 2>(square);
}

}  // namespace fastctc::cpu::FASTCTC_ISA
