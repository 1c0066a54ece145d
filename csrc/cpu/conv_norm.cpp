// With v = act(x), a frame's stats are its mean m and r = 1 / sqrt(mean((v - m)^2) + eps). With
// z = (v - m) r and h = dn * norm_weight, the gradients are
//
//   x:  act'(x) r (h - mean(h) - z mean(h z))     norm_weight: sum dn z     norm_bias: sum dn
//
// Each pass reads a frame from memory once, activates it once, and goes over it again in cache.
#include "cpu/conv_norm.h"

#include "cpu/conv_io.h"
#include "cpu/conv_math.h"
#include "cpu/parallel.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int64_t kGroupsPerThread = 8, kMinGroupFrames = 16;
constexpr int kBackwardRows = 3;

// The sum of term(c) over a frame's vectors. Several chains hide the latency of an addition.
template <class F>
FASTCTC_INLINE float sum_over(int64_t width, F term) {
  Floats even{}, odd{};
  int64_t c = 0;
  for (; c + 2 * kLanes <= width; c += 2 * kLanes) even += term(c), odd += term(c + kLanes);
  for (; c < width; c += kLanes) even += lane_index() < int(width - c) ? term(c) : Floats{};
  return fold_sum(even + odd);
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

template <class Act>
void frame_stats(const ConvParams& p, int64_t b, int64_t t, float* buffer, Act act) {
  const int64_t width = p.x.width;
  const float* x = Channels{0, width}.read(p.x, b, t, buffer);
  // Measured from its first value, a constant frame has an exact mean and a variance of zero.
  const float origin = act(load<Floats>(x)).value[0];
  const float offset = sum_over(width,
                                [=](int64_t c) __attribute__((always_inline)) {
                                  const Floats shifted = act(load<Floats>(x + c)).value - origin;
                                  store(buffer + c, shifted);
                                  return shifted;
                                }) /
                       width;
  const float squares = sum_over(width, [=](int64_t c) {
    const Floats centred = load<Floats>(buffer + c) - offset;
    return centred * centred;
  });
  float* stats = p.stats + 2 * (b * p.x.time + t);
  stats[0] = origin + offset;
  stats[1] = 1 / __builtin_sqrtf(squares / width + p.eps);
}

template <class Act>
void frame_backward(const ConvBackwardParams& p, const Rows& dn_rows, int64_t b, int64_t t,
                    const NormScratch& scratch, float* rows, float* sums, Act act) {
  const int64_t width = p.conv.x.width, pitch = scratch.pitch;
  const Channels all{0, width};
  float *z = rows, *h = rows + pitch, *slope = rows + 2 * pitch;
  const float *x = all.read(p.conv.x, b, t, z), *dn = all.read(dn_rows, b, t, h);
  const float *weight = scratch.weight, *stats = p.conv.stats + 2 * (b * p.conv.x.time + t);
  const float mean = stats[0], scale = stats[1];

  // Past the last channel, dn and weight are zero.
  Floats h_sum{}, hz_sum{};
  for (int64_t c = 0; c < width; c += kLanes) {
    const Activated v = act(load<Floats>(x + c));
    const Floats standard = (v.value - mean) * scale, d = load<Floats>(dn + c);
    const Floats weighted = d * load<Floats>(weight + c);
    store(sums + c, load<Floats>(sums + c) + d * standard);
    store(sums + pitch + c, load<Floats>(sums + pitch + c) + d);
    h_sum += weighted, hz_sum += weighted * standard;
    store(z + c, standard), store(h + c, weighted), store(slope + c, v.slope * scale);
  }
  if (!p.grad_x.data) return;
  const float h_mean = fold_sum(h_sum) / width, hz_mean = fold_sum(hz_sum) / width;
  all.write(p.grad_x, b, t, h, [=](float* to) {
    for (int64_t c = 0; c < width; c += kLanes) {
      const Floats projected = load<Floats>(h + c) - h_mean - load<Floats>(z + c) * hz_mean;
      store(to + c, projected * load<Floats>(slope + c));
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
    with_activation(p.activation, [&](auto act) {
      for_each_frame(p, group, scratch.groups, [&](int64_t b, int64_t t) {
        frame_stats(p, b, t, scratch.rows + thread * scratch.pitch, act);
      });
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
    with_activation(p.conv.activation, [&](auto act) {
      for_each_frame(p.conv, group, scratch.groups, [&](int64_t b, int64_t t) {
        frame_backward(p, dn, b, t, scratch, rows, sums, act);
      });
    });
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
