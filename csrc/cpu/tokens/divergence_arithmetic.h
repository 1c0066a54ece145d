// What each class adds to a divergence. fastctc/_primitives/divergence.py has the formulas.
//
// With e = log(other / own), B(own, other) = own * (exp(e) - 1 - e). For a small e that is a short
// series, and so is other - own. Both then keep their digits however close the two are.
#pragma once

#include "cpu/common/simd.h"
#include "shared/tokens/divergence.h"

namespace fastctc::cpu::FASTCTC_ISA {

constexpr float kSeriesEnd = 0.5f;
constexpr float kLargestRatio = 60;  // of logarithms, beyond which the smaller one cannot matter

struct ClassParts {
  Floats loss, drift, pull;
};

FASTCTC_INLINE Ints is_small(Floats e) { return (Floats)((Bits)e & 0x7fffffff) < kSeriesEnd; }

// exp(e) - 1 - e, where e is small.
FASTCTC_INLINE Floats above_tangent(Floats e) {
  Floats series = e * (1 / 40320.0f) + 1 / 5040.0f;
  series = series * e + 1 / 720.0f;
  series = series * e + 1 / 120.0f;
  series = series * e + 1 / 24.0f;
  series = series * e + 1 / 6.0f;
  series = series * e + 1 / 2.0f;
  return e * e * series;
}

// No probability makes zero, even of an infinite logarithm.
FASTCTC_INLINE Floats times(Floats probability, Floats logarithm) {
  return probability == 0 ? Floats{} : probability * logarithm;
}

FASTCTC_INLINE Floats bregman(Floats own, Floats other, Floats e) {
  return is_small(e) ? own * above_tangent(e) : (other - own) - times(own, e);
}

// other - own.
FASTCTC_INLINE Floats excess(Floats own, Floats other, Floats e) {
  return is_small(e) ? own * (e + above_tangent(e)) : other - own;
}

// The mixture is measured from the side that has the larger weight, to which it is closer.
FASTCTC_INLINE ClassParts mixed_parts(const DivergenceOptions& options, Floats q, Floats p,
                                      Floats ratio) {
  const bool student_leads = options.beta < 0.5f;
  const float minor_weight = student_leads ? options.beta : options.one_minus_beta;
  const Floats major = student_leads ? q : p;
  const Floats minor = student_leads ? p : q;
  const Floats unbounded = student_leads ? -ratio : ratio;
  const Floats e = max(min(unbounded, splat(kLargestRatio)), splat(-kLargestRatio));  // never NaN

  const Floats growth = is_small(e) ? e + above_tangent(e) : exp_bounded(e) - 1;
  const Floats over_major = log1p(minor_weight * growth);  // log(mixture / major)
  const Floats over_minor = over_major - e;
  const Floats surplus = excess(major, minor, e);
  const Floats mixture = major + minor_weight * surplus;
  return {
      .loss = (1 - minor_weight) * bregman(major, mixture, over_major) +
              minor_weight * bregman(minor, mixture, over_minor),
      .drift = student_leads ? -surplus : surplus,
      .pull = -options.one_minus_beta * q * (student_leads ? over_major : over_minor),
  };
}

// `ratio` is log(q / p). It is NaN where both are zero, and then all parts are zero.
template <DivergenceKind kKind>
FASTCTC_INLINE ClassParts parts_of(const DivergenceOptions& options, Floats q, Floats p,
                                   Floats ratio) {
  if constexpr (kKind == DivergenceKind::forward) {
    const Floats drift = excess(p, q, ratio);
    return {.loss = bregman(p, q, ratio), .drift = drift, .pull = drift};
  } else if constexpr (kKind == DivergenceKind::reverse) {
    return {.loss = bregman(q, p, -ratio), .drift = -excess(q, p, -ratio), .pull = times(q, ratio)};
  } else {
    return mixed_parts(options, q, p, ratio);
  }
}

}  // namespace fastctc::cpu::FASTCTC_ISA
