// A joiner's hidden row, a vector at a time: dropout(activation(encoder + predictor)).
#pragma once

#include <type_traits>

#include "cpu/common/dropout.h"
#include "cpu/transducer/cells.h"

namespace fastctc::cpu::FASTCTC_ISA {

// Calls f with the activation as a type, which has it as its `value`.
template <class F>
FASTCTC_INLINE void with_activation(JoinerActivation activation, F f) {
  using A = JoinerActivation;
  if (activation == A::relu) return f(std::integral_constant<A, A::relu>{});
  if (activation == A::leaky_relu) return f(std::integral_constant<A, A::leaky_relu>{});
  if (activation == A::tanh) return f(std::integral_constant<A, A::tanh>{});
  if (activation == A::sigmoid) return f(std::integral_constant<A, A::sigmoid>{});
  f(std::integral_constant<A, A::none>{});
}

// NaN stays NaN.
template <JoinerActivation kActivation>
FASTCTC_INLINE Floats activated(Floats x) {
  if constexpr (kActivation == JoinerActivation::relu) return max(Floats{}, x);
  if constexpr (kActivation == JoinerActivation::leaky_relu) return max(kLeakySlope * x, x);
  if constexpr (kActivation == JoinerActivation::tanh) return tanh(x);
  if constexpr (kActivation == JoinerActivation::sigmoid) return 1 / (1 + exp(-x));
  return x;
}

// The gradient by x, from that by activated(x).
template <JoinerActivation kActivation>
FASTCTC_INLINE Floats through_activation(Floats x, Floats upstream) {
  if constexpr (kActivation == JoinerActivation::relu) return x <= 0 ? Floats{} : upstream;
  if constexpr (kActivation == JoinerActivation::leaky_relu) {
    return x > 0 ? upstream : kLeakySlope * upstream;
  }
  if constexpr (kActivation == JoinerActivation::none) return upstream;
  // In this form, neither slope cancels where the activation saturates.
  constexpr float kRate = kActivation == JoinerActivation::tanh ? 2 : 1;
  const Floats small = exp_bounded(-kRate * (Floats)((Bits)x & 0x7fffffff));
  return upstream * (kRate * kRate * small / ((1 + small) * (1 + small)));
}

// Calls visit(c, count) for each vector of the channels from `begin` to `end`.
template <class F>
FASTCTC_INLINE void for_each_vector(int64_t begin, int64_t end, F visit) {
  int64_t c = begin;
  for (; c + kLanes <= end; c += kLanes) visit(c, int64_t{kLanes});
  if (c < end) visit(c, end - c);
}

// What one cell's hidden row is made of.
struct CellInputs {
  const float *encoder, *predictor;
  int64_t draw;  // the frame that dropout takes it for

  static FASTCTC_INLINE CellInputs at(const JoinerParams& p, Place place) {
    return {
        .encoder = p.encoder + (place.sample * p.grid.time + place.frame) * p.width,
        .predictor = p.predictor + (place.sample * p.grid.states + place.state) * p.width,
        .draw = place.frame * p.grid.states + place.state,
    };
  }

  FASTCTC_INLINE Floats sum(int64_t c, int64_t count) const {
    return load_some(encoder + c, count) + load_some(predictor + c, count);
  }

  // Dropout's factors, for the channels that have these keys.
  FASTCTC_INLINE Floats kept(const JoinerParams& p, Bits keys) const {
    return dropout_draws(keys, draw) >= p.threshold ? splat(p.kept_scale) : Floats{};
  }
};

}  // namespace fastctc::cpu::FASTCTC_ISA
