// GELU and SiLU are x F(x) for a symmetric distribution F. Working from its tail 1 - F(|x|)
// keeps the digits of small results. All passes call this one copy and so get the same bits, which
// the norm of a constant frame needs.
#include "cpu/conv/arithmetic.h"

#include <type_traits>

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

// out = the polynomial in x, whose coefficients start with the highest power's.
template <int Count, class... Lower>
FASTCTC_INLINE void polynomial(Floats (&out)[Count], const Floats (&x)[Count], float highest,
                               Lower... lower) {
  each<Count>([&](int i) { out[i] = splat(highest); });
  const auto step = [&](float next) __attribute__((always_inline)) {
    each<Count>([&](int i) { out[i] = out[i] * x[i] + next; });
  };
  (step(lower), ...);
}

// x = 2^x for x <= 0, or zero below the smallest normal number. This is exp_bounded in base 2.
template <int Count>
FASTCTC_INLINE void raise_two(Floats (&x)[Count]) {
  constexpr float kRound = 12582912.0f + 127.0f;
  Floats biased[Count], fraction[Count];
  each<Count>([&](int i) { x[i] = max(splat(-127.0f), x[i]); });
  each<Count>([&](int i) { biased[i] = x[i] + kRound; });
  each<Count>([&](int i) { fraction[i] = x[i] - (biased[i] - kRound); });
  polynomial(x, fraction, 0.000153209927f, 0.00133902751f, 0.00961852754f, 0.0555036189f,
             0.240226478f, 0.693147181f, 1.0f);
  each<Count>([&](int i) { x[i] *= (Floats)((Bits)biased[i] << 23); });
}

template <Activation Kind, bool Slope, int Count>
FASTCTC_INLINE void activate_vectors(const float* from, float* value, float* slope) {
  const auto x = [from](int i) { return load<Floats>(from + i * kLanes); };
  const auto size = [x](int i) { return (Floats)((Bits)x(i) & 0x7fffffff); };
  Floats tail[Count], density[Count];
  if constexpr (Kind == Activation::gelu) {
    Floats t[Count];
    each<Count>([&](int i) { density[i] = float(-kLog2E / 2) * x(i) * x(i); });
    each<Count>([&](int i) { t[i] = 1 / (1 + kTailRate * size(i)); });
    raise_two(density);
    polynomial(tail, t, kTail6, kTail5, kTail4, kTail3, kTail2, kTail1, kTail0);
    each<Count>([&](int i) { tail[i] *= t[i] * density[i], density[i] *= kNormalPeak; });
  } else {
    each<Count>([&](int i) { tail[i] = float(-kLog2E) * size(i); });
    raise_two(tail);
    each<Count>([&](int i) { tail[i] /= 1 + tail[i], density[i] = tail[i] * (1 - tail[i]); });
  }
  each<Count>([&](int i) {
    const Floats v = x(i), result = max(v, Floats{}) - size(i) * tail[i];
    store(value + i * kLanes, result);
    if (Slope) store(slope + i * kLanes, (v > 0 ? 1 - tail[i] : tail[i]) + v * density[i]);
  });
}

template <Activation Kind, bool Slope>
void activate_all(const float* x, int64_t count, float* value, float* slope) {
  int64_t c = 0;
  for (; c + kTogether * kLanes <= count; c += kTogether * kLanes) {
    activate_vectors<Kind, Slope, kTogether>(x + c, value + c, Slope ? slope + c : nullptr);
  }
  for (; c < count; c += kLanes) {
    activate_vectors<Kind, Slope, 1>(x + c, value + c, Slope ? slope + c : nullptr);
  }
}

// Calls f(count, c) for runs of `count` vectors from channel c on. `count` is a constant.
template <class F>
FASTCTC_INLINE void in_runs(int64_t channels, F f) {
  int64_t c = 0;
  for (; c + kTogether * kLanes <= channels; c += kTogether * kLanes) {
    f(std::integral_constant<int, kTogether>{}, c);
  }
  for (; c < channels; c += kLanes) f(std::integral_constant<int, 1>{}, c);
}

template <Activation Kind, bool Backward>
void gate_all(const GatedLine line, int64_t channels) {
  in_runs(channels, [=](auto count, int64_t first) __attribute__((always_inline)) {
    const auto at = [first](auto* values, int i) { return values + first + i * kLanes; };
    for (int i = 0; i < count * kLanes; i += 16) {
      for (int j = 0; j < (Backward ? 4 : 2); ++j)
        __builtin_prefetch(line.later[j] + first + i, 0, 2);
    }
    Floats share[count];
    if constexpr (Kind != Activation::none) {
      each<count>([&](int i) { share[i] = load<Floats>(at(line.gate, i)); });
      sigmoid(share);
    }
    each<count>([&](int i) {
      const Floats x = load<Floats>(at(line.x, i));
      Floats value = load<Floats>(at(line.gate, i)), slope = splat(1.0f);
      if constexpr (Kind == Activation::sigmoid) value = share[i], slope = value * (1 - value);
      if constexpr (Kind == Activation::silu)
        value *= share[i], slope = silu_slope(value, share[i]);
      if constexpr (Backward) {
        const Floats dn = load<Floats>(at(line.dn, i));
        store(at(line.grad_x, i), dn * value);
        store(at(line.grad_gate, i), dn * x * slope);
      }
      store(at(line.n, i), x * value);
    });
  });
}

template <Activation Kind>
void gate_either(const GatedLine& line, int64_t count) {
  (line.dn ? gate_all<Kind, true> : gate_all<Kind, false>)(line, count);
}

}  // namespace

void gate_line(Activation kind, const GatedLine& line, int64_t count) {
  if (kind == Activation::none) gate_either<Activation::none>(line, count);
  if (kind == Activation::sigmoid) gate_either<Activation::sigmoid>(line, count);
  if (kind == Activation::silu) gate_either<Activation::silu>(line, count);
}

const float* activate(Activation kind, const float* x, int64_t count, float* value, float* slope) {
  constexpr Activation kGelu = Activation::gelu, kSilu = Activation::silu;
  if (kind == Activation::none) return x;
  if (kind == kGelu) {
    (slope ? activate_all<kGelu, true> : activate_all<kGelu, false>)(x, count, value, slope);
  } else {
    (slope ? activate_all<kSilu, true> : activate_all<kSilu, false>)(x, count, value, slope);
  }
  return value;
}

}  // namespace fastctc::cpu::FASTCTC_ISA
