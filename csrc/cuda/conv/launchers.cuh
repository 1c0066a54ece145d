// The conv primitive. With d the upstream gradient after dropout, and dy = d * act(gate):
//
//   y[t]  = bias + sum over k of w[k] n[t + k - left]       grad gate = d y act'(gate)
//   dn[t] = sum over k of w[K - 1 - k] dy[t + k - right]    grad bias = sum over t of dy[t]
//   dw[K - 1 - k] = sum over t of n[t] dy[t + k - right]
//
// Each sum is K multiply-adds to an element, and at K = 31 they cost about what memory does. The
// residual is 1 more in w[left].
//
// With a norm and v = act(x), a frame's stats are its mean m and r = 1 / sqrt(mean((v - m)^2) +
// eps). With z = (v - m) r and h = dn * norm_weight, the gradients are
//
//   x:  act'(x) r (h - mean(h) - z mean(h z))     norm_weight: sum dn z     norm_bias: sum dn
//
// z is always computed from x, since n has few of its digits if norm_weight is far below norm_bias.
//
// gates.cuh has the input gate and the activation of y. Without a norm, short kernels go to
// short.cu, and longer ones that need anything from that file go to gated.cu.
//
// This file has what the kernels hand to each other.
#pragma once

#include "cuda/common/launch.cuh"
#include "shared/conv/params.h"

namespace fastctc::cuda {

// Of one frame's h and h z.
struct alignas(8) FrameSums {
  float h, hz;
};

// (B, T, strips): each is over one strip of channels.
struct StripSums {
  FrameSums* data;
  int strips;
};

// Shares of the parameters' gradients, one from each group of frames: (groups, lines, C). Only the
// lines of gradients that are needed get written.
struct Partials {
  enum Line { kNormWeight, kNormBias, kBias, kFirstTap };
  static constexpr int64_t kMaxGroups = 256;
  float* data = nullptr;
  int groups, lines;

  Partials(const ConvBackwardParams& p, int64_t groups) : groups(groups) {
    const bool vectors = p.grad_bias.data || p.grad_norm_weight.data || p.grad_norm_bias.data;
    lines = p.grad_weight.data ? kFirstTap + p.conv.taps : kFirstTap * vectors;
  }

  void take(Arena& arena, int64_t width) { data = arena.take<float>(width * groups * lines); }
};

using Allocate = std::function<void*(int64_t)>;

// Calls lay_out(arena) to measure the scratch, and again once that is allocated.
template <class F>
void with_scratch(const Allocate& allocate, F lay_out) {
  Arena arena{0};
  lay_out(arena);
  arena = {reinterpret_cast<uintptr_t>(allocate(arena.used))};
  lay_out(arena);
}

constexpr int kShortTaps = 4;

inline bool is_short(const ConvParams& p) { return !p.norm_weight.data && p.taps <= kShortTaps; }

inline bool is_gated(const ConvParams& p) {
  return p.input_gate.data || p.initial_state.data || p.seq_idx ||
         p.output_activation != Activation::none;
}

void short_forward(const ConvForwardParams&, Queue);
void short_backward(const ConvBackwardParams&, Queue, const Allocate&);
void gated_forward(const ConvForwardParams&, Queue);
void gated_backward(const ConvBackwardParams&, Queue, const Allocate&);
void norm_stats(const ConvParams&, Queue);
int frame_sums_strips(const ConvParams&, Queue);
void frame_sums(const ConvBackwardParams&, StripSums, Queue);
void add_partials(const ConvBackwardParams&, Partials, Queue);

}  // namespace fastctc::cuda
