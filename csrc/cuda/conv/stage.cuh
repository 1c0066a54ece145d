// The convolution's prologues: n and dy, from memory into windows.
//
// A fetch starts the loads of a thread's packs in some frames. Staging turns them into lines i,
// i + kStep, and so on, with zeros for frames that do not count. The two are apart so that data can
// arrive during a correlation. What is absent is fetched as zeros: registers that are
// written on only some paths would be held all round the loop.
#pragma once

#include "cuda/conv/window.cuh"

namespace fastctc::cuda {

// The `(B, T, C)` tensors that the prologues read.
struct Sources {
  PackedRows x, gate, upstream;
};

template <class T, class G>
struct Input {
  template <int Count>
  struct Fetched {
    Pack<T> packs[Count];
    float means[Count], scales[Count];
  };

  const ConvParams& p;
  const Thread<G>& me;
  Column<T> x;
  const float* stats;

  __device__ __forceinline__ Input(const ConvParams& p, const Sources& from, const Thread<G>& me,
                                   const Sample& sample)
      : p(p),
        me(me),
        x(from.x, sample.b, me.c),
        stats(held(p.stats + (p.stats ? 2 * sample.b * p.x.time : 0))) {}

  template <int Count>
  __device__ __forceinline__ Fetched<Count> fetch(Frames<G::kStep, Count> frames) const {
    Fetched<Count> fetched{};
    x.load(frames, fetched.packs);
    if (!p.stats) return fetched;
#pragma unroll
    for (int f = 0; f < Count; ++f) {
      const float* at = stats + size_t{2} * frames.source(f);
      fetched.means[f] = at[0], fetched.scales[f] = at[1];
    }
    return fetched;
  }

  template <int Count>
  __device__ __forceinline__ void stage(Frames<G::kStep, Count> frames, const Fetched<Count>& from,
                                        int i, float* n) const {
    if (!frames.outside()) {
      Values v[Count];
      if (p.stats) {
        Values weight, bias;
        me.get(me.norm_weight, 0, weight), me.get(me.norm_bias, 0, bias);
        activate(p, from.packs, v);
        for_each_element<Count>([&](int f, int j) {
          v[f][j] = (v[f][j] - from.means[f]) * from.scales[f] * weight[j] + bias[j];
        });
      } else {
        unpack(p.x.dtype, from.packs, v);
      }
      me.put(n, i, v);
    }
    me.mask(n, i, frames);
  }
};

// The window of d act'(gate), if there is one. A null pointer would make its accesses generic.
struct Factors {
  float* lines;
  bool wanted;
};

// These lack dropout's factor for what it keeps, which is in the staged taps.
template <class T, class G>
struct Gradient {
  template <int Count>
  struct Fetched {
    Pack<T> upstreams[Count], gates[Count];
  };

  const ConvParams& p;
  const Thread<G>& me;
  Column<T> upstream, gate;
  float factor;

  __device__ __forceinline__ Gradient(const ConvParams& p, const Sources& from, const Thread<G>& me,
                                      const Sample& sample)
      : p(p),
        me(me),
        upstream(from.upstream, sample.b, me.c),
        gate(from.gate, sample.b, me.c),
        factor(sample.factor) {}

  template <int Count>
  __device__ __forceinline__ Fetched<Count> fetch(Frames<G::kStep, Count> frames) const {
    Fetched<Count> fetched;
    upstream.load(frames, fetched.upstreams);
    gate.load(frames, fetched.gates);
    return fetched;
  }

  template <int Count, class... Maybe>
  __device__ __forceinline__ void stage(Frames<G::kStep, Count> frames, const Fetched<Count>& from,
                                        int i, float* dy, Maybe... factors) const {
    if (frames.outside()) return me.mask(dy, i, frames);
    Values d[Count];
    unpack(p.x.dtype, from.upstreams, d);
    me.drop(p, frames, d);
    if (factor != 1) for_each_element<Count>([&](int f, int j) { d[f][j] *= factor; });
    if (p.gate.data) through_gate(from.gates, d, i, factors...);
    me.put(dy, i, d);
    me.mask(dy, i, frames);
  }

 private:
  template <int Count>
  __device__ __forceinline__ void through_gate(const Pack<T> (&gates)[Count], Values (&d)[Count],
                                               int) const {
    Values value[Count];
    activate(p, gates, value);
    for_each_element<Count>([&](int f, int j) { d[f][j] *= value[f][j]; });
  }

  template <int Count>
  __device__ __forceinline__ void through_gate(const Pack<T> (&gates)[Count], Values (&d)[Count],
                                               int i, Factors factors) const {
    Values value[Count], slope[Count];
    activate<Form::product>(p, gates, value, slope);
    for_each_element<Count>([&](int f, int j) { slope[f][j] *= d[f][j], d[f][j] *= value[f][j]; });
    if (factors.wanted) me.put(factors.lines, i, slope);
  }
};

// Stages the halo with which a segment starts, whose first frame is `origin`.
template <template <class, class> class Source, class T, class G, class... Others>
__device__ __forceinline__ void stage_halo(const Source<T, G>& source, const Sample& sample,
                                           int origin, float* window, Others... others) {
#pragma unroll 1
  for (int i = source.me.top; i < source.me.halo; i += G::kStep) {
    const Frames<G::kStep, 1> frame{origin + i, sample.frames};
    if (frame.outside()) {
      source.me.mask(window, i, frame);
    } else {
      source.stage(frame, source.fetch(frame), i, window, others...);
    }
  }
}

}  // namespace fastctc::cuda
