// Vectors of float64 that fill one register, with an exponential and a logarithm.
#pragma once

#include "cpu/common/simd.h"

namespace fastctc::cpu::FASTCTC_ISA {

constexpr int kRealLanes = kLanes / 2;
constexpr double kNever = -__builtin_inf();  // the logarithm of no probability

using Reals = double __attribute__((vector_size(4 * kLanes)));
using Mask = int64_t __attribute__((vector_size(4 * kLanes)));  // what comparing them gives

FASTCTC_INLINE Reals splat(double x) { return x - Reals{}; }

// first, first + 1, ...
FASTCTC_INLINE Reals counting_from(int64_t first) {
  return generate<Reals>([](int i) { return double(i); }) + double(first);
}

// e^x for x <= 700, within 1e-14 of it. It is zero for x below -700, and for NaN.
FASTCTC_INLINE Reals exp(Reals x) {
  // Adding 1.5 * 2^52 rounds to an integer, left in the low bits with the exponent's bias on it.
  constexpr double kRound = 0x1.8p52 + 1023;
  const Reals biased = x * kLog2E + kRound;
  const Reals r = x - (biased - kRound) * kLn2;
  // Taylor's series, in pairs of terms, since a sweep waits for this result.
  const Reals r2 = r * r, r4 = r2 * r2;
  const Reals low = (1 + r) + r2 * (1 / 2. + r * (1 / 6.));
  const Reals middle = (1 / 24. + r * (1 / 120.)) + r2 * (1 / 720. + r * (1 / 5040.));
  const Reals high = (1 / 40320. + r * (1 / 362880.)) + r2 * (1 / 3628800. + r * (1 / 39916800.));
  const Reals power = (Reals)((Pairs)biased << 52);
  return x >= -700 ? (low + r4 * (middle + r4 * high)) * power : Reals{};
}

// log(x) for a normal x, and -inf for zero.
FASTCTC_INLINE Reals log(Reals x) {
  // x = 2^k m with m between sqrt(1/2) and sqrt(2), and log(m) = 2 atanh(s).
  const Pairs one = (Pairs)splat(1.0);
  const Pairs biased = ((Pairs)x + (one - (Pairs)splat(0.7071067811865476))) >> 52;
  const Reals m = (Reals)((Pairs)x - (biased << 52) + one);
  const Reals k = (Reals)(biased | (Pairs)splat(0x1p52)) - (0x1p52 + 1023);
  const Reals s = (m - 1) / (m + 1), q = s * s, q2 = q * q, q4 = q2 * q2;
  const Reals low = (2 + q * (2 / 3.)) + q2 * (2 / 5. + q * (2 / 7.));
  const Reals high = (2 / 9. + q * (2 / 11.)) + q2 * (2 / 13. + q * (2 / 15.)) + q4 * (2 / 17.);
  return x > 0 ? k * kLn2 + s * (low + q4 * high) : splat(kNever);
}

// log(sum(exp(terms))), for terms below +inf.
FASTCTC_INLINE Reals log_sum_exp(const Reals* terms, int count) {
  if (count == 2) {
    const Reals top = max(terms[0], terms[1]);
    return top + log(1 + exp(min(terms[0], terms[1]) - top));
  }
  Reals top = splat(kNever), sum{};
  for (int i = 0; i < count; ++i) top = max(terms[i], top);
  for (int i = 0; i < count; ++i) sum += exp(terms[i] - top);
  return top + log(sum);
}

}  // namespace fastctc::cpu::FASTCTC_ISA
