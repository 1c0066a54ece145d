// The convolution's prologues: n and dy, from memory into windows.
//
// A fetch starts the loads of a thread's packs in frames t, t + kStep, and so on. Staging turns
// them into lines i, i + kStep, and so on, with zeros for frames that do not count. The two are
// apart so that data can arrive during a correlation. A fetch first clears its registers, even if
// it is not wanted: otherwise the compiler keeps what they held all round the loop.
#pragma once

#include "cuda/conv_math.cuh"
#include "cuda/conv_window.cuh"

namespace fastctc::cuda {

template <class T, class G>
struct Input {
  template <int Count>
  struct Fetched {
    Pack<T> packs[Count];
    float means[Count], scales[Count];
  };

  const ConvParams& p;
  const Thread<G>& me;
  const Sample& sample;
  Column<T> x;

  __device__ __forceinline__ Input(const ConvParams& p, const Thread<G>& me, const Sample& sample)
      : p(p), me(me), sample(sample), x(p.x, sample.b, me.c) {}

  template <int Count>
  __device__ __forceinline__ void fetch(Fetched<Count>& to, int t, bool wanted = true) const {
    to = {};
    if (!wanted) return;
    x.template load<G::kStep>(to.packs, t, sample.frames);
    if (!p.stats) return;
    const float* stats = p.stats + 2 * (sample.b * p.x.time + t);
#pragma unroll
    for (int f = 0; f < Count; ++f, stats += 2 * G::kStep) {
      if (sample.counts(t + f * G::kStep)) to.means[f] = stats[0], to.scales[f] = stats[1];
    }
  }

  template <int Count>
  __device__ __forceinline__ void stage(const Fetched<Count>& from, int t, float* n, int i) const {
    Values weight, bias;
    me.get(me.norm_weight, 0, weight), me.get(me.norm_bias, 0, bias);
#pragma unroll
    for (int f = 0; f < Count; ++f, t += G::kStep, i += G::kStep) {
      if (!sample.counts(t)) {
        me.clear(n, i);
        continue;
      }
      Values v;
      from.packs[f].unpack(p.x.dtype, v);
      if (p.stats) {
        activate(p.activation, v);
#pragma unroll
        for (int j = 0; j < kChannels; ++j) {
          v[j] = (v[j] - from.means[f]) * from.scales[f] * weight[j] + bias[j];
        }
      }
      me.put(n, i, v);
    }
  }
};

// The window of d act'(gate), if there is one. A null pointer would make its accesses generic.
struct Factors {
  float* lines;
  bool wanted;
};

template <class T, class G>
struct Gradient {
  template <int Count>
  struct Fetched {
    Pack<T> upstreams[Count], gates[Count];
  };

  const ConvParams& p;
  const Thread<G>& me;
  const Sample& sample;
  Column<T> upstream, gate;
  Dropout dropout;

  __device__ __forceinline__ Gradient(const ConvBackwardParams& q, const Thread<G>& me,
                                      const Sample& sample)
      : p(q.conv),
        me(me),
        sample(sample),
        upstream(q.upstream, sample.b, me.c),
        gate(p.gate, sample.b, me.c),
        dropout(p, sample, me.c) {}

  template <int Count>
  __device__ __forceinline__ void fetch(Fetched<Count>& to, int t, bool wanted = true) const {
    to = {};
    if (!wanted) return;
    upstream.template load<G::kStep>(to.upstreams, t, sample.frames);
    if (p.gate.data) gate.template load<G::kStep>(to.gates, t, sample.frames);
  }

  template <int Count>
  __device__ __forceinline__ void stage(const Fetched<Count>& from, int t, float* dy,
                                        Factors factors, int i) const {
#pragma unroll
    for (int f = 0; f < Count; ++f, t += G::kStep, i += G::kStep) {
      if (!sample.counts(t)) {
        me.clear(dy, i);
        if (factors.wanted) me.clear(factors.lines, i);
        continue;
      }
      Values d;
      from.upstreams[f].unpack(p.x.dtype, d);
      dropout.apply(t, d);
      if (p.gate.data) {
        Values value, slope;
        from.gates[f].unpack(p.x.dtype, value);
        activate(p.activation, value, slope);
#pragma unroll
        for (int j = 0; j < kChannels; ++j) slope[j] *= d[j], d[j] *= value[j];
        if (factors.wanted) me.put(factors.lines, i, slope);
      }
      me.put(dy, i, d);
    }
  }
};

// Stages the halo with which a segment starts, whose first frame is `origin`.
template <template <class, class> class Source, class T, class G, class... Windows>
__device__ __forceinline__ void stage_halo(const Source<T, G>& source, int origin,
                                           Windows... windows) {
#pragma unroll 1
  for (int i = source.me.row; i < source.me.halo; i += G::kStep) {
    typename Source<T, G>::template Fetched<1> fetched;
    source.fetch(fetched, origin + i);
    source.stage(fetched, origin + i, windows..., i);
  }
}

}  // namespace fastctc::cuda
