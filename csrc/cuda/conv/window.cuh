// A thread's two roles in the windows of shared memory, and the correlation over them.
//
// Windows slide: each frame is staged once, and a tile's last K - 1 frames are carried to the front
// as the next one's halo. In the role that moves packs a thread keeps to its own lines, those that
// are `row` modulo kStep from the end of the halo. So reading results, carrying and staging need no
// barrier between them.
#pragma once

#include "cuda/conv/arithmetic.cuh"
#include "cuda/conv/plan.cuh"

namespace fastctc::cuda {

struct alignas(8) Pair {
  float a, b;

  __device__ void operator+=(Pair other) { a += other.a, b += other.b; }
};

struct alignas(16) HalfPack {
  float a, b, c, d;
};

// sums[r] += w(k) * x[r + k] for k < Taps, from zero if `First`. Indices of x count lines of Pitch
// pairs. Each value is read from shared memory once.
template <bool First, int Taps, int Pitch, int Run, class Weights>
__device__ __forceinline__ void add_taps(Pair (&sums)[Run], Weights w, const Pair* x) {
  Pair window[Run + Taps - 1];
#pragma unroll
  for (int r = 0; r < Run - 1; ++r) window[r] = x[r * Pitch];
#pragma unroll
  for (int k = 0; k < Taps; ++k) {
    window[k + Run - 1] = x[(k + Run - 1) * Pitch];
    const Pair weight = w(k);
    const bool fresh = First && k == 0;
#pragma unroll
    for (int r = 0; r < Run; ++r) sums[r].a = weight.a * window[r + k].a + (fresh ? 0 : sums[r].a);
#pragma unroll
    for (int r = 0; r < Run; ++r) sums[r].b = weight.b * window[r + k].b + (fresh ? 0 : sums[r].b);
  }
}

// A correlation in unrolled pieces of taps. Tap k meets line k, or if `Reversed` line K - 1 - k.
template <bool Reversed, int Pitch>
struct Correlation {
  const Pair *w, *x;
  int taps;

  // The first piece is the longest that fits, so a common width needs no other.
  template <int Taps, int... Shorter, int Run>
  __device__ __forceinline__ void begin(Pair (&sums)[Run]) {
    if constexpr (sizeof...(Shorter) > 0) {
      if (taps < Taps) return begin<Shorter...>(sums);
    }
    piece<true, Taps>(sums, [&](int k) {
      const HalfPack two = reinterpret_cast<const HalfPack*>(w)[k / 2];
      return k % 2 ? Pair{two.c, two.d} : Pair{two.a, two.b};
    });
  }

  template <int Taps, int... Shorter, int Run>
  __device__ __forceinline__ void finish(Pair (&sums)[Run]) {
#pragma unroll 1
    while (taps >= Taps) piece<false, Taps>(sums, [&](int k) { return w[k]; });
    if constexpr (sizeof...(Shorter) > 0) finish<Shorter...>(sums);
  }

 private:
  template <bool First, int Taps, int Run, class F>
  __device__ __forceinline__ void piece(Pair (&sums)[Run], F tap) {
    taps -= Taps;
    add_taps<First, Taps, Pitch>(
        sums, [&](int k) { return tap(Reversed ? Taps - 1 - k : k); },
        Reversed ? x + taps * Pitch : x);
    w += Taps;
    if (!Reversed) x += Taps * Pitch;
  }
};

// The frames [first, end) of a sample, in whole tiles.
struct Segment : Sample {
  int first, end;

  // A thread's share of the next tile, which is at `start`. Past the end, none of it counts.
  template <int Step, int Count>
  __device__ Frames<Step, Count> after(Frames<Step, Count> share, int start) const {
    return {share.t + Step * Count, start < end ? frames : 0};
  }
};

// A thread's way into lines of shared memory.
template <class G>
struct Lines {
  int pack;  // where in a line

  static __device__ float* line(float* lines, int i) { return lines + i * G::kPitch; }

  // Its pack in line i.
  __device__ __forceinline__ void put(float* lines, int i, const Values& v) const {
    float* at = line(lines, i) + pack;
    *reinterpret_cast<HalfPack*>(at) = {v[0], v[1], v[2], v[3]};
    *reinterpret_cast<HalfPack*>(at + G::kSecondHalf) = {v[4], v[5], v[6], v[7]};
  }

  __device__ __forceinline__ void get(float* lines, int i, Values& v) const {
    const float* at = line(lines, i) + pack;
    const HalfPack low = *reinterpret_cast<const HalfPack*>(at);
    const HalfPack high = *reinterpret_cast<const HalfPack*>(at + G::kSecondHalf);
    v[0] = low.a, v[1] = low.b, v[2] = low.c, v[3] = low.d;
    v[4] = high.a, v[5] = high.b, v[6] = high.c, v[7] = high.d;
  }
};

template <class G>
struct Thread : Lines<G> {
  static constexpr int kPairPitch = G::kPitch / 2;
  using Run = Pair[G::kRun];
  using Share = Frames<G::kStep, G::kRows>;  // of a tile
  using Lines<G>::line;
  using Lines<G>::put;
  using Lines<G>::get;

  int strip, group, halo;
  int row, top;  // its first frame of a tile, and its first line of a window
  int64_t c;     // the pack's first channel
  int pair, slot, run;
  int own_taps;                                                     // where its pair's are
  float *norm_weight, *norm_bias, *bias, *keys, *weights, *window;  // the first window

  __device__ Thread(const ConvParams& p, const Plan& plan) {
    strip = blockIdx.x % unsigned(plan.strips), group = blockIdx.x / unsigned(plan.strips);
    halo = p.taps - 1;
    row = held(threadIdx.x / G::kPacks), top = held(unsigned(row + halo) % G::kStep);
    const int channel = threadIdx.x % G::kPacks * kChannels;
    this->pack = held(G::position(channel)), c = int64_t{strip} * G::kStrip + channel;
    pair = held(threadIdx.x % G::kPairs), slot = threadIdx.x / G::kPairs,
    run = held(slot * G::kRun);
    own_taps = held(pair * G::tap_pitch(p.taps));
    norm_weight = shared<float>(), norm_bias = line(norm_weight, 1), bias = line(norm_bias, 1);
    keys = line(bias, 1), weights = line(keys, 1);
    window = weights + held(G::kPairs * G::tap_pitch(p.taps));
  }

  __device__ float* after(float* a_window) const { return line(a_window, halo + G::kTile); }

  // The taps and the bias are staged times dropout's factor for what it keeps, and the taps times
  // norm_weight too if `Scaled`. `for_each_segment` has the barrier.
  template <bool Scaled = false>
  __device__ __forceinline__ void stage_parameters(const ConvParams& p) const {
    const int channel = threadIdx.x % G::kStrip, at = G::position(channel);
    const int64_t own = int64_t{strip} * G::kStrip + channel;
    const bool exists = own < p.x.width;
    const float scale = p.kept_scale * (Scaled ? read(p.norm_weight, own, exists) : 1.0f);
    float* taps = weights + at / 2 * G::tap_pitch(p.taps) + at % 2;
    if (!Scaled && threadIdx.x < G::kStrip) {
      norm_weight[at] = read(p.norm_weight, own, exists);
      norm_bias[at] = read(p.norm_bias, own, exists);
      bias[at] = read(p.bias, own, exists) * scale;
    }
    const auto stage_weights = [&](auto element) {
      constexpr int kTeams = G::kThreads / G::kStrip, kBatch = 8;  // loads in flight
      const int team = threadIdx.x / G::kStrip, present = exists ? p.taps : 0;
      const auto* from = static_cast<const decltype(element)*>(p.weight.data) + own * p.taps + team;
#pragma unroll 1
      for (int k = team; k < p.taps; k += kBatch * kTeams, from += kBatch * kTeams) {
        decltype(element) w[kBatch] = {};
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (i * kTeams < present - k) w[i] = from[i * kTeams];
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (i * kTeams < p.taps - k) taps[2 * (k + i * kTeams)] = widen(w[i]) * scale;
        }
      }
      if (p.residual && p.left % kTeams == team) taps[2 * p.left] += scale;
    };
    if (p.weight.dtype == Dtype::float32) stage_weights(float{});
    if (p.weight.dtype == Dtype::float16) stage_weights(__half{});
    if (p.weight.dtype == Dtype::bfloat16) stage_weights(__nv_bfloat16{});
  }

  // Is a barrier. Also stages dropout's keys for the sample.
  __device__ __forceinline__ void begin_sample(const ConvParams& p, int64_t b) const {
    __syncthreads();
    if (!p.seed) return;
    if (threadIdx.x < G::kStrip) {
      keys[G::position(threadIdx.x)] =
          dropout::key(*p.seed, b, int64_t{strip} * G::kStrip + threadIdx.x);
    }
    __syncthreads();
  }

  // Does not scale the values that are kept.
  template <int Count>
  __device__ __forceinline__ void drop(const ConvParams& p, Frames<G::kStep, Count> frames,
                                       Values (&values)[Count]) const {
    if (!p.seed || p.threshold == 0) return;
    Values own;
    get(keys, 0, own);
    dropout::drop(own, p.threshold, frames, values);
  }

  template <class F>
  __device__ __forceinline__ void for_each_segment(const ConvParams& p, const Plan& plan,
                                                   F visit) const {
    const int64_t begin = group * plan.share;
    int64_t b = begin / plan.tiles_per_sample;
    int64_t left = clamp<int64_t>(plan.tiles - begin, 0, plan.share);
    for (int first = begin - b * plan.tiles_per_sample; left > 0; first = 0, ++b) {
      const int count = clamp<int64_t>(left, 0, plan.tiles_per_sample - first);
      begin_sample(p, b);
      visit(Segment{{p, b}, first * G::kTile, (first + count) * G::kTile});
      left -= count;
    }
  }

  // Its packs in lines i, i + kStep, and so on.
  template <int Count>
  __device__ __forceinline__ void put(float* lines, int i, const Values (&v)[Count]) const {
#pragma unroll
    for (int f = 0; f < Count; ++f) put(lines, i + f * G::kStep, v[f]);
  }

  template <int Count>
  __device__ __forceinline__ void get(float* lines, int i, Values (&v)[Count]) const {
#pragma unroll
    for (int f = 0; f < Count; ++f) get(lines, i + f * G::kStep, v[f]);
  }

  // Zeros for the frames that do not count.
  template <int Count>
  __device__ __forceinline__ void mask(float* lines, int i, Frames<G::kStep, Count> frames) const {
    if (frames.all_count()) return;
#pragma unroll
    for (int f = 0; f < Count; ++f) {
      if (!frames.counts(f)) put(lines, i + f * G::kStep, Values{});
    }
  }

  // In this order, a halo may be longer than a tile.
  template <class... Windows>
  __device__ __forceinline__ void carry(Windows... windows) const {
#pragma unroll 1
    for (int i = top; i < halo; i += G::kStep) {
      Values values;
      ((get(windows, i + G::kTile, values), put(windows, i, values)), ...);
    }
  }

  // Its pair in line i.
  __device__ Pair* pair_at(float* lines, int i) const {
    return reinterpret_cast<Pair*>(line(lines, i)) + pair;
  }

  // The sums for its run.
  template <bool Reversed>
  __device__ __forceinline__ void correlate(float* lines, Run& sums) const {
    Correlation<Reversed, kPairPitch> rest{reinterpret_cast<const Pair*>(weights + own_taps),
                                           pair_at(lines, run), halo + 1};
    if constexpr (std::is_same_v<G, Narrow>) {  // it is for long kernels, where that saves little
      rest.template begin<1>(sums);
    } else {
      rest.template begin<31, 15, 9, 7, 4, 3, 1>(sums);
    }
    if (rest.taps > 0) rest.template finish<16, 4, 1>(sums);
  }

  template <bool Reversed>
  __device__ __forceinline__ void correlate(float* lines, float* results) const {
    Run sums;
    correlate<Reversed>(lines, sums);
#pragma unroll
    for (int r = 0; r < G::kRun; ++r) *pair_at(results, run + r) = sums[r];
  }
};

}  // namespace fastctc::cuda
