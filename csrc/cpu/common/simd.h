// Vectors of FASTCTC_LANES lanes, in the vector extension that GCC and Clang share.
#pragma once

#include <cstdint>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "shared/common/params.h"

#define FASTCTC_INLINE inline __attribute__((always_inline))

namespace fastctc::cpu::FASTCTC_ISA {

constexpr int kLanes = FASTCTC_LANES;
constexpr float kInf = __builtin_inff();
constexpr float kNan = __builtin_nanf("");
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Doubles = double __attribute__((vector_size(8 * kLanes)));
using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));  // half as many lanes

template <class V>
FASTCTC_INLINE V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
FASTCTC_INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

// The vector whose lane i is lane(i).
template <class V, class F, std::size_t... I>
FASTCTC_INLINE V generate(F lane, std::index_sequence<I...>) {
  return V{lane(int{I})...};
}

template <class V, class F>
FASTCTC_INLINE V generate(F lane) {
  return generate<V>(lane, std::make_index_sequence<sizeof(V) / sizeof(V{}[0])>{});
}

// Lane i of the result is lane Pattern(i) of a followed by b.
template <int (*Pattern)(int), class V, std::size_t... I>
FASTCTC_INLINE V shuffle(V a, V b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pattern(I)...});
#endif
}

template <int (*Pattern)(int), class V>
FASTCTC_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_index_sequence<kLanes>{});
}

FASTCTC_INLINE Floats splat(float x) { return x - Floats{}; }
FASTCTC_INLINE Ints splat(int32_t x) { return x - Ints{}; }
FASTCTC_INLINE Ints lane_index() {
  return generate<Ints>([](int i) { return i; });
}

// For scalars and vectors. Where either argument is NaN, the result is b.
template <class V>
FASTCTC_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
FASTCTC_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <int Distance>
constexpr int partner(int i) {
  return i ^ Distance;
}

template <int Distance = kLanes / 2, class F>
FASTCTC_INLINE float fold(Floats v, F combine) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return fold<Distance / 2>(combine(v, shuffle<partner<Distance>>(v, v)), combine);
  }
}

FASTCTC_INLINE float fold_max(Floats v) {
  return fold(v, [](Floats a, Floats b) { return max(a, b); });
}

FASTCTC_INLINE float fold_sum(Floats v) {
  return fold(v, [](Floats a, Floats b) { return a + b; });
}

// Whether a comparison held in any lane.
FASTCTC_INLINE bool any(Ints mask) {
#ifdef __AVX512F__
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif defined(__AVX2__) && FASTCTC_LANES == 8
  return _mm256_movemask_ps((__m256)mask) != 0;
#else
  uint64_t bits = 0;
  for (int i = 0; i < kLanes / 2; ++i) bits |= ((Pairs)mask)[i];
  return bits != 0;
#endif
}

// e^r for |r| <= ln(2) / 2, from a minimax fit; exactly 1 at 0.
FASTCTC_INLINE Floats exp_near_zero(Floats r) {
  Floats p = 0.00138144672f * r + 0.00836878084f;
  p = p * r + 0.0416683927f;
  p = p * r + 0.166665196f;
  p = p * r + 0.49999994f;
  p = p * r + 1.0f;
  return p * r + 1.0f;
}

// e^x for x <= 89. NaN stays NaN, and below the smallest normal number the result is zero.
FASTCTC_INLINE Floats exp_bounded(Floats x) {
  x = max(splat(-88.0f), x);
  // Adding 1.5 * 2^23 rounds to an integer, left in the low bits with the exponent's bias on it.
  constexpr float kRound = 12582912.0f + 127.0f;
  const Floats biased = x * float(kLog2E) + kRound;
  const Floats n = biased - kRound;
  // ln 2 in two parts, the first short enough for its product with n to be exact.
  constexpr float kHigh = 710.0f / 1024.0f, kLow = float(kLn2 - kHigh);
  return exp_near_zero(x - n * kHigh - n * kLow) * (Floats)((Bits)biased << 23);
}

FASTCTC_INLINE Floats exp(Floats x) { return exp_bounded(min(splat(89.0f), x)); }

// log(1 + x) for finite x >= 0, and for -1 and NaN.
FASTCTC_INLINE Floats log1p(Floats x) {
  // 1 + x = 2^k (1 + f) with 1 + f between sqrt(1/2) and sqrt(2), and log(1 + f) = 2 atanh(s).
  const Floats sum = 1 + x;
  const Ints k = ((Ints)sum - (Ints)splat(0.70710678f)) >> 23;
  const Floats f = k == 0 ? x : (Floats)((Bits)sum - ((Bits)k << 23)) - 1;
  const Floats s = f / (2 + f), q = s * s;
  const Floats series = q * (2 / 3.0f + q * (2 / 5.0f + q * (2 / 7.0f + q * (2 / 9.0f))));
  const Floats result = (f - s * (f - series)) + __builtin_convertvector(k, Floats) * float(kLn2);
  return sum > 0 ? result : sum == 0 ? splat(-kInf) : sum;
}

FASTCTC_INLINE Floats tanh(Floats x) {
  // Near zero 1 - e would cancel, so a minimax fit takes over there.
  const Floats size = (Floats)((Bits)x & 0x7fffffff), e = exp_bounded(-2 * size), s = x * x;
  const Floats far = (Floats)((Bits)((1 - e) / (1 + e)) | ((Bits)x & 0x80000000));
  return size < 0.5f
             ? x + x * s *
                       (((0.017241486f * s - 0.053045492f) * s + 0.133258789f) * s - 0.333331439f)
             : far;
}

}  // namespace fastctc::cpu::FASTCTC_ISA
