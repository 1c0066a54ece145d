// Dropout's hash, on vectors. fastctc/_primitives/dropout.py defines it.
#pragma once

#include "cpu/common/simd.h"
#include "shared/common/dropout.h"

namespace fastctc::cpu::FASTCTC_ISA {

template <class Word>
FASTCTC_INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * kMixFirst;
  return (x ^ x >> 13) * kMixSecond;
}

// Of sample b's channels from c on.
FASTCTC_INLINE Bits dropout_keys(uint64_t seed, int64_t b, int64_t c) {
  const Bits channels = (Bits)lane_index() + uint32_t(c);
  return mix(mix(channels ^ uint32_t(seed)) + mix(uint32_t(b ^ seed >> 32)));
}

FASTCTC_INLINE Ints dropout_draws(Bits keys, int64_t t) {
  return (Ints)(mix(keys ^ uint32_t(t) * kFrameStep) >> (32 - kDrawBits));
}

}  // namespace fastctc::cpu::FASTCTC_ISA
