// The gates and the activation around a convolution without a norm. With f the input's activation
// and d the upstream gradient:
//
//   n   = x f(input_gate)    grad x = dn f(input_gate)    grad input_gate = dn x f'(input_gate)
//   out = act(y) gate        dy = d act'(y) gate          grad gate = d act(y)
//
// With an input gate the residual is not 1 more in a tap: it adds x to y, and so dy to x's
// gradient.
#pragma once

#include "cuda/conv/arithmetic.cuh"
#include "cuda/conv/launchers.cuh"

namespace fastctc::cuda {

// What such kernels read, in either pass. `p.residual` is set only if it is 1 more in a tap.
struct Gating {
  ConvParams p;
  bool add_x;
  PackedRows x, gate, input_gate, upstream;

  Gating(const ConvParams& given, const Rows& upstream)
      : p(given),
        add_x(p.residual && p.input_gate.data),
        x(p.x),
        gate(p.gate),
        input_gate(p.input_gate),
        upstream(upstream) {
    p.residual = p.residual && !add_x;
  }

  // The frames of a sample that have a result, and those of the state that count.
  __device__ int shown(int frames) const { return p.full_output ? p.x.time : frames; }
  __device__ int early(int frames) const { return p.initial_state.data && frames > 0 ? p.left : 0; }
};

// The sigmoid, SiLU or no activation, in place. No norm follows, so this can take fewer
// instructions than `activate` does.
template <int Count>
__device__ __forceinline__ void logistic(Activation kind, Values (&x)[Count],
                                         Values (&slope)[Count]) {
  const auto sigmoid = [](float v) { return rows::reciprocal_flushed(1 + rows::exp_flushed(-v)); };
  if (kind == Activation::none) {
    for_each_element<Count>([&](int f, int j) { slope[f][j] = 1; });
  } else if (kind == Activation::silu) {
    for_each_element<Count>([&](int f, int j) {
      const float share = sigmoid(x[f][j]);
      x[f][j] *= share, slope[f][j] = fmaf(x[f][j], 1 - share, share);
    });
  } else {
    for_each_element<Count>([&](int f, int j) {
      x[f][j] = sigmoid(x[f][j]), slope[f][j] = fmaf(-x[f][j], x[f][j], x[f][j]);
    });
  }
}

// y's activation is never the sigmoid, and saying so leaves out its code.
__device__ __forceinline__ Activation of_output(const ConvParams& p) {
  return p.output_activation == Activation::none ? Activation::none : Activation::silu;
}

template <int Count>
__device__ __forceinline__ void multiply(Values (&values)[Count], const Values (&by)[Count]) {
  for_each_element<Count>([&](int f, int j) { values[f][j] *= by[f][j]; });
}

// Some frames of a tensor and of its gate, as they are in memory.
template <class T, int Count>
struct GatedPacks {
  Pack<T> values[Count], gates[Count];
};

// x and the input gate, or the upstream gradient and the gate. Unless `Gated`, there is no gate.
template <class T, bool Gated = true>
struct GatedColumn {
  Column<T> values, gates;

  template <class... Where>
  __device__ __forceinline__ GatedColumn(const PackedRows& values, const PackedRows& gates,
                                         Where... where)
      : values(values, where...), gates(gates, where...) {}

  template <int Step, int Count>
  __device__ __forceinline__ GatedPacks<T, Count> fetch(Frames<Step, Count> frames) const {
    GatedPacks<T, Count> packs{};
    values.load(frames, packs.values);
    if constexpr (Gated) gates.load(frames, packs.gates);
    return packs;
  }
};

// n, and its slopes by x and by the input gate. The second is not set without that gate.
template <bool Gated = true, class T, int Count>
__device__ __forceinline__ void gate_input(const ConvParams& p, const GatedPacks<T, Count>& from,
                                           Values (&n)[Count], Values (&by_x)[Count],
                                           Values (&by_gate)[Count]) {
  unpack(p.x.dtype, from.values, n);
  if (Gated && p.input_gate.data) {
    unpack(p.x.dtype, from.gates, by_x);
    logistic(p.input_activation, by_x, by_gate);
    multiply(by_gate, n), multiply(n, by_x);
  } else {
    for_each_element<Count>([&](int f, int j) { by_x[f][j] = by_gate[f][j] = 1; });
  }
}

template <bool Gated = true, class T, int Count>
__device__ __forceinline__ void gate_input(const ConvParams& p, const GatedPacks<T, Count>& from,
                                           Values (&n)[Count]) {
  Values by_x[Count], by_gate[Count];
  gate_input<Gated>(p, from, n, by_x, by_gate);
}

template <class T, int Step, int Count>
__device__ __forceinline__ void add(const Column<T>& x, Frames<Step, Count> frames,
                                    Values (&y)[Count]) {
  Pack<T> packs[Count];
  Values values[Count];
  x.load(frames, packs);
  unpack(x.rows.dtype, packs, values);
  for_each_element<Count>([&](int f, int j) { y[f][j] += values[f][j]; });
}

template <bool Gated, class T, int Count>
__device__ __forceinline__ void times_gate(const ConvParams& p, const Pack<T> (&gates)[Count],
                                           Values (&values)[Count]) {
  if (!Gated || !p.gate.data) return;
  Values gate[Count];
  unpack(p.x.dtype, gates, gate);
  multiply(values, gate);
}

// Turns y into the result.
template <bool Gated = true, class T, int Count>
__device__ __forceinline__ void gate_output(const ConvParams& p, const Pack<T> (&gates)[Count],
                                            Values (&y)[Count]) {
  Values slope[Count];
  logistic(of_output(p), y, slope);
  times_gate<Gated>(p, gates, y);
}

// Turns y into the gate's gradient.
template <bool Gated = true, class T, int Count>
__device__ __forceinline__ void through_output(const ConvParams& p,
                                               const GatedPacks<T, Count>& from, float factor,
                                               Values (&y)[Count], Values (&dy)[Count]) {
  logistic(of_output(p), y, dy);
  Values d[Count];
  unpack(p.x.dtype, from.values, d);
  if (factor != 1) for_each_element<Count>([&](int f, int j) { d[f][j] *= factor; });
  multiply(y, d), multiply(dy, d);
  times_gate<Gated>(p, from.gates, dy);
}

// Frame t of the state, for -left <= t < 0. There are few, so these take the way for any strides.
template <class T>
__device__ __forceinline__ void read_state(const ConvParams& p, int64_t b, int t, int64_t c,
                                           Values& n) {
  const Pack<T> packs[] = {Pack<T>::gather(p.initial_state, b, t + p.left, c)};
  unpack(p.x.dtype, packs, reinterpret_cast<Values(&)[1]>(n));
}

template <class T>
__device__ __forceinline__ void write_state(const Rows& state, int64_t b, int t, int64_t c,
                                            const Values& dn) {
  Pack<T> packs[1];
  round_to(state.dtype, reinterpret_cast<const Values(&)[1]>(dn), packs);
  Pack<T>::scatter(state, b, t + state.time, c, packs[0]);
}

}  // namespace fastctc::cuda
