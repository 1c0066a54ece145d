// Probabilities as mantissa * 2^exponent, with a float32 mantissa and an int32 exponent. Sums and
// products need no exp or log, cannot underflow, and keep 24 bits however small they get.
#pragma once

#include "cpu/common/simd.h"
#include "shared/ctc/params.h"

namespace fastctc::cpu::FASTCTC_ISA {

// "Normal" cells have mantissas in [1, 2).
struct Cells {
  Floats mantissa;
  Ints exponent;
};

// One cell in memory, so that a gather takes one load.
struct alignas(8) Cell {
  float mantissa;
  int32_t exponent;
};

FASTCTC_INLINE Cells zero_cells() { return {splat(1.0f), splat(kZero)}; }

FASTCTC_INLINE Cells select(Ints mask, Cells a, Cells b) {
  return {mask < 0 ? a.mantissa : b.mantissa, mask < 0 ? a.exponent : b.exponent};
}

// a + b for a normal a, and b's mantissa in [1, 2^BitsOfB). The sum's is in [1, 2^(BitsOfB + 31)).
// Only a is shifted, up or down. Where the shift is cut short, the smaller term is overstated but
// still below 2^-28 of the larger, and rounds away.
template <int BitsOfB>
FASTCTC_INLINE Cells add(Cells a, Cells b) {
  const Ints exponent = max(b.exponent, a.exponent - (BitsOfB + 29));
  const Bits shift = (Bits)max(a.exponent - exponent, splat(-30));
  return {(Floats)((Bits)a.mantissa + (shift << 23)) + b.mantissa, exponent};
}

FASTCTC_INLINE Cells normalise(Cells a) {
  const Ints bits = (Ints)a.mantissa;
  return {(Floats)((bits & 0x007fffff) | 0x3f800000),
          max(a.exponent + (bits >> 23) - 127, splat(kZero))};
}

FASTCTC_INLINE Cells multiply(Cells a, Cells b) {
  return normalise({a.mantissa * b.mantissa, a.exponent + b.exponent});
}

// a / 2^unit as float32, for a normal a; zero where that is below 2^-120.
template <class Unit>  // one for all lanes, or one for each
FASTCTC_INLINE Floats to_float(Cells a, Unit unit) {
  const Ints shift = a.exponent - unit;
  return (Floats)(((Bits)a.mantissa + ((Bits)shift << 23)) & (Bits)(shift > -121));
}

// e^(x - top) for x <= top, with mantissas in [0.7, 1.5). The exponent is split off in float64,
// which keeps the mantissa accurate when x is far below top. NaN becomes zero.
FASTCTC_INLINE Cells exp_cells(Floats x, Floats top) {
  const Doubles gap = __builtin_convertvector(x, Doubles) - __builtin_convertvector(top, Doubles);
  constexpr double kRound = 0x1.8p52;
  const Doubles whole = (gap * kLog2E + kRound) - kRound;
  const Floats rest = __builtin_convertvector(gap - whole * kLn2, Floats);
  const Ints in_range = x - top > float(kZero * kLn2);
  // Converting `whole` where it is out of range gives some integer, which is not used.
  return select(in_range, {exp_near_zero(rest), __builtin_convertvector(whole, Ints)},
                zero_cells());
}

// That of a logit, from its row's stats. Without any, it is one already.
FASTCTC_INLINE double log_probability(float logit, const float* stats) {
  if (!stats) return logit;
  return stats[1] == -kInf ? -kInf : (double(logit) - stats[0]) - stats[1];
}

template <int From>
constexpr int interleaved(int i) {
  return From + i / 2 + i % 2 * kLanes;
}

FASTCTC_INLINE void store_cells(Cell* to, Cells cells) {
  const Ints m = (Ints)cells.mantissa, e = cells.exponent;
  store(to, shuffle<interleaved<0>>(m, e));
  store(to + kLanes / 2, shuffle<interleaved<kLanes / 2>>(m, e));
}

// Within each 128 bits, which is one instruction: that field of a's two cells, then of b's.
template <int Field>
constexpr int field_of_cells(int i) {
  return i / 4 * 4 + i % 2 * 2 + Field + (i & 2 ? kLanes : 0);
}

// Scalar loads: gather instructions are slower on AMD, and on Intel with current microcode.
FASTCTC_INLINE Cells gather_cells(const Cell* table, const int32_t* at) {
  const auto two_of_four = [&](int first) {
    return (Floats)generate<Pairs>(
        [&](int i) { return load<uint64_t>(table + at[i / 2 * 4 + first + i % 2]); });
  };
  const Floats a = two_of_four(0), b = two_of_four(2);
  return {shuffle<field_of_cells<0>>(a, b), (Ints)shuffle<field_of_cells<1>>(a, b)};
}

}  // namespace fastctc::cpu::FASTCTC_ISA
