// With v = act(x), a frame's stats are its mean m and r = 1 / sqrt(mean((v - m)^2) + eps). With
// z = (v - m) r and h = dn * norm_weight, the gradients are
//
//   x:  act'(x) r (h - mean(h) - z mean(h z))     norm_weight: sum dn z     norm_bias: sum dn
//
// Each pass reads a frame from memory once, activates it once, and goes over it again in cache.
#include "cpu/conv/norm.h"

#include "cpu/common/parallel.h"
#include "cpu/conv/arithmetic.h"
#include "cpu/conv/memory.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int64_t kGroupsPerThread = 8, kMinGroupFrames = 16;
constexpr int kBackwardRows = 3;

// The sum of term(c) over a frame's vectors. Several chains hide the latency of an addition.
template <class F>
FASTCTC_INLINE float sum_over(int64_t width, F term) {
  Floats sums[4] = {};
  int64_t c = 0;
  for (; c + 4 * kLanes <= width; c += 4 * kLanes) {
    for (int i = 0; i < 4; ++i) sums[i] += term(c + i * kLanes);
  }
  for (; c < width; c += kLanes) sums[0] += lane_index() < int(width - c) ? term(c) : Floats{};
  return fold_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Calls visit(b, t) for the frames of one group that count.
template <class F>
FASTCTC_INLINE void for_each_frame(const ConvParams& p, int64_t group, int64_t groups, F visit) {
  const int64_t count = p.x.batch * p.x.time;
  for (int64_t row = count * group / groups; row < count * (group + 1) / groups; ++row) {
    const int64_t b = row / p.x.time, t = row % p.x.time;
    if (t < Sample(p, b).frames) visit(b, t);
  }
}

void frame_stats(const ConvParams& p, int64_t b, int64_t t, float* buffer) {
  const int64_t width = p.x.width;
  const float* x = Channels{0, width}.read(p.x, b, t, buffer);
  const float* v = activate(p.activation, x, width, buffer);
  // Measured from its first value, a constant frame has an exact mean and a variance of zero.
  const float origin = v[0];
  const auto shifted = [=](int64_t c) { return load<Floats>(v + c) - origin; };
  const float offset = sum_over(width, shifted) / width;
  const float squares = sum_over(width, [=](int64_t c) {
    const Floats centred = shifted(c) - offset;
    return centred * centred;
  });
  float* stats = p.stats + 2 * (b * p.x.time + t);
  stats[0] = origin + offset;
  // A variance that overflows would turn the frame into zeros, and nobody would know.
  const float variance = squares / width + p.eps;
  stats[1] = variance < kInf ? 1 / __builtin_sqrtf(variance) : kNan;
}

void frame_backward(const ConvBackwardParams& p, const Rows& dn_rows, int64_t b, int64_t t,
                    const NormScratch& scratch, float* rows, float* sums) {
  const int64_t width = p.conv.x.width, pitch = scratch.pitch;
  const Channels all{0, width};
  float *values = rows, *buffer = rows + pitch;
  float* slope =
      p.grad_x.data && p.conv.activation != Activation::none ? rows + 2 * pitch : nullptr;
  const float* v =
      activate(p.conv.activation, all.read(p.conv.x, b, t, values), width, values, slope);
  const float *dn = all.read(dn_rows, b, t, buffer), *weight = scratch.weight;
  const float* stats = p.conv.stats + 2 * (b * p.conv.x.time + t);
  const float mean = stats[0], scale = stats[1];
  const auto z = [=](int64_t c) { return (load<Floats>(v + c) - mean) * scale; };

  // Past the last channel, dn and weight are zero.
  Floats h_sum{}, hz_sum{};
  for (int64_t c = 0; c < width; c += kLanes) {
    const Floats d = load<Floats>(dn + c), dz = d * z(c), gain = load<Floats>(weight + c);
    store(sums + c, load<Floats>(sums + c) + dz);
    store(sums + pitch + c, load<Floats>(sums + pitch + c) + d);
    h_sum += d * gain, hz_sum += dz * gain;
  }
  if (!p.grad_x.data) return;
  const float h_mean = fold_sum(h_sum) / width, hz_mean = fold_sum(hz_sum) / width;
  all.write(p.grad_x, b, t, buffer, [=](float* to) {
    for (int64_t c = 0; c < width; c += kLanes) {
      const Floats h = load<Floats>(dn + c) * load<Floats>(weight + c);
      const Floats grad = (h - h_mean - z(c) * hz_mean) * scale;
      store(to + c, slope ? grad * load<Floats>(slope + c) : grad);
    }
  });
}

}  // namespace

NormScratch::NormScratch(const Rows& x, int threads, bool backward, Arena& arena)
    : pitch(round_up(x.width, 16) + 16),  // or rows of a power of two would share cache sets
      groups(min(ceil_div(x.batch * x.time, kMinGroupFrames), threads * kGroupsPerThread)),
      rows(arena.take<float>(threads * pitch * (backward ? kBackwardRows : 1))),
      weight(backward ? arena.take<float>(pitch) : nullptr),
      sums(backward ? arena.take<float>(groups * 2 * pitch) : nullptr) {}

void norm_stats(const ConvParams& p, const NormScratch& scratch, int threads) {
  parallel_for(scratch.groups, threads, [&](int64_t group, int thread) {
    for_each_frame(p, group, scratch.groups, [&](int64_t b, int64_t t) {
      frame_stats(p, b, t, scratch.rows + thread * scratch.pitch);
    });
  });
}

void norm_backward(const ConvBackwardParams& p, const Rows& dn, const NormScratch& scratch,
                   int threads) {
  const Channels all{0, p.conv.x.width};
  const int64_t pitch = scratch.pitch;
  all.read(p.conv.norm_weight, scratch.weight);
  parallel_for(scratch.groups, threads, [&](int64_t group, int thread) {
    float *rows = scratch.rows + thread * kBackwardRows * pitch,
          *sums = scratch.sums + group * 2 * pitch;
    __builtin_memset(sums, 0, 2 * pitch * sizeof(float));
    for_each_frame(p.conv, group, scratch.groups,
                   [&](int64_t b, int64_t t) { frame_backward(p, dn, b, t, scratch, rows, sums); });
  });
  for (int64_t c = 0; c < 2 * pitch; c += kLanes) {
    Floats total{};
    for (int64_t group = 0; group < scratch.groups; ++group) {
      total += load<Floats>(scratch.sums + group * 2 * pitch + c);
    }
    store(scratch.rows + c, total);
  }
  all.write(p.grad_norm_weight, scratch.rows);
  all.write(p.grad_norm_bias, scratch.rows + pitch);
}

}  // namespace fastctc::cpu::FASTCTC_ISA
