// Cross-entropy on the rows primitive; shared/tokens/arithmetic.h has the derivation.
//
// Both kernels are bound by memory: the first reads a row once, the second reads and writes it
// once. A token that does not count is never read. The options have kernels of their own,
// `General`, so that plain logits do not pay for their registers, and so have the statistics.
#include "cuda/common/rows.cuh"
#include "shared/tokens/arithmetic.h"

namespace fastctc::cuda {
namespace {

using namespace rows;

struct Logit {
  float z, slope;  // dz/dx
};

struct Transform {
  float scale, softcap, ratio;

  __device__ explicit Transform(const TokenOptions& o)
      : scale(o.scale),
        softcap(o.softcap),
        ratio(o.softcap == 0 ? 0.0f : 2 * kLog2e * o.scale / o.softcap) {}

  // tanh(u) = 1 - 2 r for r = 1 / (1 + exp(2 u)). That cancels below |u| = 1/2, where a minimax fit
  // takes over. With y = 2 u log2(e), its variable is y^2, and its bound log2(e). A logit that is
  // not `present` must be -inf, and stays that.
  __device__ Logit capped(float x, bool present = true) const {
    const float y = x * (present ? ratio : 1.0f);
    const float r = reciprocal_flushed(1 + exp2_flushed(y)), s = y * y;
    float fit = scale * 3.58871043e-06f * s - scale * 9.19223829e-05f;
    fit = ((fit * s + scale * 1.92255036e-03f) * s - scale * 4.00375236e-02f) * s + scale;
    const float far = (present ? softcap : -INFINITY) - 2 * softcap * r;
    return {fabsf(y) < kLog2e ? x * fit : far, 4 * scale * r * (1 - r)};
  }
  // Adding zero rounds the product at once. Fused into z - top, it would miss top itself.
  __device__ Logit scaled(float x) const { return {fmaf(x, scale, 0.0f), scale}; }
  __device__ Logit operator()(float x) const { return softcap == 0 ? scaled(x) : capped(x); }
};

// RowExtras, of a thread's share of a row.
struct RunningExtras {
  float depths = 0, mean = 0;  // the first is the sum of exp(z - top) (top - z)
  int argmax = INT32_MAX;

  __device__ void raise(const RunningSum& before, float top) {
    if (top <= before.top) return;
    const float rise = fminf(top - before.top, kDeepest);
    depths = (depths + (before.ones + before.rest) * rise) * exp_flushed(before.top - top);
    argmax = INT32_MAX;
  }
  // For the class v, or -1. `share` is its logit's part of the mean.
  __device__ void add(int v, float share, float gap, float term) {
    depths -= term * fmaxf(gap, -kDeepest);
    if (v >= 0) mean += share;
    if (gap == 0 && v < argmax) argmax = v;
  }
  template <int Size>
  __device__ RowExtras merged(const RunningSum& own, const RunningSum& all) {
    raise(own, all.top);
    return {Team<Size>::reduce(depths, Sum{}) / (all.ones + all.rest),
            Team<Size>::reduce(mean, Sum{}),
            Team<Size>::reduce(argmax, [](int a, int b) { return a < b ? a : b; })};
  }
};

template <class T, int Size, bool General, bool Extras = false>
__global__ void __launch_bounds__(kThreads, 2) token_loss_kernel(const TokenLossParams p) {
  using Us = Team<Size>;
  const int64_t i = Us::row(), b = i / p.x.time, t = i % p.x.time;
  if (b >= p.x.batch) return;
  const Token token(p.tokens, p.x.width, i);
  if (!token.counts || !token.valid) {
    if (Us::rank() == 0) token.skip().store(p, i);
    if (Extras && Us::rank() == 0) skip_stats(p.stats, i, token);
    return;
  }
  const Transform transform(p.options);
  const float at_label = widen(row_at<T>(p.x, b, t)[token.label * p.x.stride_v]);
  const Logit label = General ? transform(at_label) : Logit{at_label, 1.0f};
  const bool smooth = General && p.options.smoothing != 0;
  const float each = Extras ? 1.0f / p.x.width : 0.0f;

  RunningSum sum;
  RunningExtras extras;
  float spread = 0, weights = 0;
  scan_row<T, Size>(p.x, b, t, [&](auto& values, [[maybe_unused]] auto column) {
    constexpr int kCount = sizeof values / sizeof(float);
    if (General && transform.softcap != 0) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        values[j] = transform.capped(values[j], column(j - j % kPack<T>) >= 0).z;
      }
    } else if (General) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        if (column(j - j % kPack<T>) >= 0) values[j] = transform.scaled(values[j]).z;
      }
    }
    const RunningSum before = sum;
    sum.add(values, [&](int j, float gap, float term) {
      if (Extras && j == 0) extras.raise(before, sum.top);
      const int in_pack = j % kPack<T>, first = column(j - in_pack);
      if (Extras) extras.add(first < 0 ? -1 : first + in_pack, values[j] * each, gap, term);
    });
    if (!smooth) return;
    float spreads = 0, ws = 0;
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const int v = column(j);
      if (v < 0) continue;
      const float w = p.tokens.class_weight ? p.tokens.class_weight[v] : 1.0f;
      spreads += w * (sum.top - values[j]);
      ws += w;
    }
    spread = raised_spread(spread, weights, sum.top - before.top) + spreads;
    weights += ws;
  });
  const RunningSum own = sum;
  sum.merge<Size>();
  if (General) {
    spread = Us::reduce(raised_spread(spread, weights, sum.top - own.top), Sum{});
    weights = Us::reduce(weights, Sum{});
  }
  const RowExtras more = Extras ? extras.merged<Size>(own, sum) : RowExtras{};
  if (Us::rank() > 0) return;
  const RowSummary<float> row{sum.top, sum.log_sum(), label.z, label.slope, weights, spread};
  TokenResult result = token.finish(p, row);
  if (Extras) finish_stats(p, i, row, more, result.terms);
  result.store(p, i);
}

template <class T, int Size, bool General, bool OfStats = false>
__global__ void __launch_bounds__(kThreads, 2) token_gradient_kernel(const TokenGradientParams p) {
  using Us = Team<Size>;
  const int64_t i = Us::row(), b = i / p.x.time, t = i % p.x.time;
  if (b >= p.x.batch) return;
  const float g = token_factor(p.upstream, p.divisor, p.labels[i], i);
  const bool live = g != 0;
  const TokenTerms terms = p.terms[i];
  const float dense = g * terms.dense, smooth = g * terms.smooth;
  const Transform transform(p.options);
  map_row<T, Size>(p.x, p.grad, b, t, live, [&](float x, int v) {
    const Logit logit = General ? transform(x) : Logit{x, 1.0f};
    const float gap = logit.z - terms.top, term = exp_flushed(gap);
    const float w = General && !OfStats && p.class_weight && v >= 0 ? p.class_weight[v] : 1.0f;
    const float by_z =
        OfStats ? term * (dense + smooth * fmaxf(gap, -kDeepest)) : term * dense - smooth * w;
    return live ? by_z * logit.slope : 0.0f;
  });
  if (!live) return;
  Us::sync();  // another thread has written the label's column
  if (Us::rank() > 0) return;
  assign(row_at<T>(p.grad, b, t)[p.labels[i] * p.grad.stride_v], g * terms.label);
}

bool is_plain(const TokenOptions& o) { return o.scale == 1 && o.softcap == 0; }

}  // namespace

void token_loss(const TokenLossParams& p, Queue queue) {
  use_device(queue.device);
  const bool plain = is_plain(p.options) && p.options.smoothing == 0;
  launch_rows("cross-entropy", p.x, p, queue, [&](auto element, auto size) {
    using T = decltype(element);
    if (p.stats.argmax || p.stats_upstream) return &token_loss_kernel<T, size(), true, true>;
    return plain ? &token_loss_kernel<T, size(), false> : &token_loss_kernel<T, size(), true>;
  });
}

void token_gradient(const TokenGradientParams& p, Queue queue) {
  use_device(queue.device);
  const bool plain = is_plain(p.options) && !p.class_weight;
  launch_rows("cross-entropy gradient", p.x, p, queue, [&](auto element, auto size) {
    using T = decltype(element);
    if (p.of_stats) return &token_gradient_kernel<T, size(), true, true>;
    return plain ? &token_gradient_kernel<T, size(), false>
                 : &token_gradient_kernel<T, size(), true>;
  });
}

}  // namespace fastctc::cuda
