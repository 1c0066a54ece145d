// Cross-entropy on the rows primitive; shared/tokens/arithmetic.h has the derivation.
//
// Each kernel reads an element from memory once, and the gradient writes it once. Plain logits cost
// one exponential in each. A softcap adds another and a division, and smoothing two operations.
// The statistics add an exponential too, and their gradient always takes its rows one by one.
// Tokens are taken a group at a time: one wide row, or a tile of rows with one to each lane.
#include "cpu/common/row_per_lane.h"
#include "cpu/instruction_set.h"
#include "shared/tokens/arithmetic.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int64_t kMaxTasks = 512;

struct Logit {
  Floats z, slope;  // dz/dx
};

// Adding zero rounds a product at once. Fused into the later z - top, it would miss top itself.
FASTCTC_INLINE Logit transform(const TokenOptions& o, Floats x) {
  if (o.softcap == 0) return {x * o.scale + 0.0f, splat(o.scale)};
  const Floats t = tanh(x * (o.scale / o.softcap));
  return {t * o.softcap + 0.0f, (1 - t * t) * o.scale};
}

FASTCTC_INLINE bool is_plain(const TokenOptions& o) { return o.scale == 1 && o.softcap == 0; }

FASTCTC_INLINE bool needs_extras(const TokenLossParams& p) {
  return p.stats.argmax || p.stats_upstream;
}

// RowExtras, of the blocks so far.
struct RunningExtras {
  double depths = 0, total = 0;  // the sums of exp(z - top) (top - z), and of z / kBlock
  int32_t argmax = 0;

  // `block` is filled up with -inf. The row's RunningSum had `top` and `sum` before it.
  FASTCTC_INLINE void add(const float* block, int64_t start, int64_t count, double top, double sum,
                          float new_top) {
    if (new_top > top) {
      if (sum != 0) depths = (depths + sum * (new_top - top)) * __builtin_exp(top - new_top);
      int v = 0;
      while (block[v] != new_top) ++v;
      argmax = int32_t(start + v);
    }
    Floats deep{}, zs{};
    for (int64_t v = 0; v < count; v += kLanes) {
      const Floats z = load<Floats>(block + v), gap = max(splat(-kDeepest), z - new_top);
      deep -= exp_bounded(gap) * gap;
      zs += (lane_index() < int(count - v) ? z : Floats{}) * (1.0f / kBlock);
    }
    depths += fold_sum(deep), total += fold_sum(zs);
  }
};

// The same for a vector of rows.
struct LaneExtras {
  Floats depths, total;
  Ints argmax;

  // As scan_tile's `further`.
  FASTCTC_INLINE void add(const Staged& staged, int j, int64_t first, int count,
                          const LaneSums& before, Floats top) {
    const Floats rise = min(top - before.top, splat(kDeepest));
    Floats deep{}, zs{};
    for (int v = count - 1; v >= 0; --v) {  // so that the first of equals is the last to be noted
      const Floats z = staged[v][j], gap = max(splat(-kDeepest), z - top);
      deep -= exp_bounded(gap) * gap;
      zs += z * (1.0f / kBlock);
      argmax = (z == top) & (top > before.top) ? splat(int32_t(first + v)) : argmax;
    }
    depths = (depths + (before.others + 1) * rise) * exp_bounded(-rise) + deep;
    total += zs;
  }
};

// Transforms a block at a time into L1, and takes the other sums from there.
template <class Format>
FASTCTC_INLINE RunningSum sum_transformed(const TokenLossParams& p, const Row<Format> x,
                                          RowSummary<float>& row, RowExtras* more) {
  const TokenOptions options = p.options;
  const Row<Float32> class_weight(p.tokens.class_weight, x.width);
  RunningSum sum;
  RunningExtras extras;
  double spread = 0, weights = 0;
  for (int64_t start = 0; start < x.width; start += kBlock) {
    const int64_t count = min(kBlock, x.width - start);
    const auto exists = [count](int64_t v) { return lane_index() < int(count - v); };
    alignas(64) float block[kBlock];
    for (int64_t v = 0; v < count; v += kLanes) {
      prefetch_ahead(x, start + v);
      store(block + v, exists(v) ? transform(options, x.read_some(start + v)).z : splat(-kInf));
    }
    const double before = sum.top, sum_before = sum.sum;
    sum.add(Row<Float32>(block, kBlock), 0, round_up(count, kLanes), nullptr);
    if (more) extras.add(block, start, count, before, sum_before, sum.top);
    if (options.smoothing == 0) continue;
    Floats spreads{}, ws{};
    for (int64_t v = 0; v < count; v += kLanes) {
      const Floats w = class_weight.data ? class_weight.read_some(start + v) : splat(1.0f);
      spreads += exists(v) ? w * (sum.top - load<Floats>(block + v)) : Floats{};
      ws += exists(v) ? w : Floats{};
    }
    spread = raised_spread(spread, weights, sum.top - before) + fold_sum(spreads);
    weights += fold_sum(ws);
  }
  row.spread = float(spread);
  row.weights = float(weights);
  if (more) {
    *more = {float(extras.depths / sum.sum), float(extras.total * kBlock / x.width), extras.argmax};
  }
  return sum;
}

// What a gradient needs beside the logits, and beside each token's label and terms.
struct Factors {
  const float* class_weight;  // null without smoothing
  Upstream upstream;
  const float* divisor;
  TokenOptions options;
  bool of_stats;
};

// The fields of a group's TokenResults, each in an array.
template <int kSize>
struct Results {
  float loss[kSize], weight[kSize];
  int32_t label[kSize];
  TokenTerms terms[kSize];

  FASTCTC_INLINE void set(int i, const TokenResult& r) {
    loss[i] = r.loss, weight[i] = r.weight, label[i] = r.label, terms[i] = r.terms;
  }
};

template <class T>
FASTCTC_INLINE void copy_if_wanted(T* to, int64_t first, const T* from, int count) {
  if (to) __builtin_memcpy(to + first, from, count * sizeof(T));
}

FASTCTC_INLINE double sum_of(const float* values, int count) {
  double parts[8] = {}, sum = 0;
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    for (int k = 0; k < 8; ++k) parts[k] += values[i + k];
  }
  for (int k = 0; i > 0 && k < 8; ++k) sum += parts[k];
  for (; i < count; ++i) sum += values[i];
  return sum;
}

template <class Format>
struct OneRow {
  static constexpr int kSize = 1;

  // Fills `out`, and returns whether the labels are valid.
  static FASTCTC_INLINE bool loss(const TokenLossParams& p, int64_t i, int, Results<1>& out) {
    const Token token(p.tokens, p.x.width, i);
    if (!token.counts || !token.valid) {
      out.set(0, token.skip()), skip_stats(p.stats, i, token);
      return !token.counts;
    }
    const Row<Format> x(p.x, i / p.x.time, i % p.x.time);
    const Logit label = transform(p.options, x.pick(1, [&](int) { return token.label; }));
    RowSummary<float> row{0, 0, label.z[0], label.slope[0], 0, 0};
    RowExtras extras, *more = needs_extras(p) ? &extras : nullptr;
    const bool plain = is_plain(p.options) && p.options.smoothing == 0 && !more;
    const RunningSum sum = plain ? sum_exp(x) : sum_transformed(p, x, row, more);
    row.top = sum.top;
    row.log_sum = sum.log_sum();
    out.set(0, token.finish(p, row));
    if (more) finish_stats(p, i, row, extras, out.terms[0]);
    return true;
  }

  static FASTCTC_INLINE void gradient(const Rows& from, const Rows& to, const Factors& f, int64_t i,
                                      int, const int32_t* label, const TokenTerms* terms) {
    const Row<Format> x(from, i / from.time, i % from.time), grad(to, i / to.time, i % to.time);
    write_gradient(x, grad, f, token_factor(f.upstream, f.divisor, *label, i), *label, *terms);
  }

  // `g` is the token's factor.
  static FASTCTC_INLINE void write_gradient(const Row<Format> x, const Row<Format> grad,
                                            const Factors& f, float g, int32_t label,
                                            const TokenTerms terms) {
    if (g == 0) return clear_row(grad);
    const TokenOptions options = f.options;
    const float top = terms.top, dense = g * terms.dense, smooth = g * terms.smooth;
    const auto general = [=](Floats v, Floats w) {
      const Logit logit = transform(options, v);
      return (exp(logit.z - top) * dense - smooth * w) * logit.slope;
    };
    const auto of_stats = [=](Floats v) {
      const Logit logit = transform(options, v);
      const Floats gap = max(splat(-kDeepest), logit.z - top);
      return exp(gap) * (dense + smooth * gap) * logit.slope;
    };
    if (f.of_stats) {
      map_row(grad, of_stats, x);
    } else if (f.class_weight) {
      map_row(grad, general, x, Row<Float32>(f.class_weight, x.width));
    } else if (is_plain(options)) {
      map_row(grad, [=](Floats v) { return exp(v - top) * dense - smooth; }, x);
    } else {
      map_row(grad, [=](Floats v) { return general(v, splat(1.0f)); }, x);
    }
    grad.place(1, [&](int) { return label; }, splat(g * terms.label));
  }
};

// finish_stats for `count` tokens from number `first` on. `share` is exp(-log_sum).
FASTCTC_INLINE void store_stats(const TokenLossParams& p, int64_t first, int count,
                                const RowSummary<Floats>& row, Floats share,
                                const LaneExtras& extras) {
  const auto write = [&](float* to, Floats values) {
    write_some(Row<Float32>(to + first, count), 0, count, values);
  };
  write(p.stats.log_probs, (row.label - row.top) - row.log_sum);
  write(p.stats.entropy, row.log_sum + extras.depths * share);
  write(p.stats.logsumexp, row.top + row.log_sum);
  write(p.stats.mean_logit, extras.total / float(p.x.width) * float(kBlock));
  for (int i = 0; i < count; ++i) p.stats.argmax[first + i] = extras.argmax[i];
}

// The same for a tile. Tokens that do not count are computed too, and their results left unused.
template <class Format>
struct RowPerLane {
  static constexpr int kSize = kTile;

  // The loops over single tokens have no branches, so that the compiler vectorises them.
  static bool loss(const TokenLossParams& given, int64_t first, int count, Results<kTile>& out) {
    const TokenLossParams p = given;  // a copy, which no store can change
    const Tile<Format> x(p.x, first, count);
    const Tokens& tokens = p.tokens;
    alignas(64) int32_t labels[kTile], used[kTile];
    alignas(64) float weights[kTile], ws[kTile], terms[4][kTile];
    const int lanes = x.vectors * kLanes;
    for (int i = 0; i < lanes; ++i) labels[i] = 0, used[i] = 1, weights[i] = ws[i] = 1;
    if (tokens.token_weight) copy_if_wanted(weights, 0, tokens.token_weight + first, count);
    for (int i = 0; tokens.mask && i < count; ++i) used[i] = tokens.mask[first + i];
    int unused = 0;
    for (int i = 0; i < count; ++i) {
      const int64_t label = tokens.target[first + i];
      used[i] &= (label != tokens.ignore_index) & (weights[i] != 0) &
                 (uint64_t(label) < uint64_t(p.x.width));
      labels[i] = int32_t(label) & -used[i];
      unused += 1 - used[i];
    }
    for (int i = 0; tokens.class_weight && i < count; ++i) ws[i] = tokens.class_weight[labels[i]];

    LaneSums sums[kTileVectors];
    float class_weights = 0;
    LaneExtras extras[kTileVectors];
    const bool with_stats = p.stats.argmax != nullptr;
    if (is_plain(p.options) && p.options.smoothing == 0 && !with_stats) {
      scan_tile(x, [](Floats v) { return v; }, nullptr, nullptr, sums);
    } else {
      for (LaneExtras& each : extras) each = LaneExtras{};
      const auto z = [&](Floats v) { return transform(p.options, v).z; };
      const auto add_extras = [&](const Staged& staged, int j, const auto&... others) {
        if (with_stats) extras[j].add(staged, j, others...);
      };
      scan_tile(x, z, tokens.class_weight, p.options.smoothing != 0 ? &class_weights : nullptr,
                sums, add_extras);
    }
    for (int j = 0, i = 0; j < x.vectors; ++j, i += kLanes) {
      const LaneSums s = sums[j];
      const Logit label = transform(p.options, x.pick(j, labels + i));
      const RowSummary<Floats> row{s.top,       log1p(s.others),      label.z,
                                   label.slope, splat(class_weights), s.spread};
      const Floats share = 1 / (1 + s.others), softmax = exp_bounded(label.z - s.top) * share;
      const Floats missing = label.z == s.top ? -s.others * share : softmax - 1;
      const Floats weight = load<Floats>(weights + i), w = load<Floats>(ws + i);
      const TokenFormulas<Floats> f(p, row, weight, w, share, softmax, missing);
      store(out.loss + i, f.loss), store(out.weight + i, max(weight, -weight) * w);
      store(out.label + i, load<Ints>(labels + i));
      store(terms[0] + i, s.top), store(terms[1] + i, f.dense);
      store(terms[2] + i, f.smooth), store(terms[3] + i, f.label);
      if (with_stats) store_stats(p, first + i, min(kLanes, count - i), row, share, extras[j]);
    }
    for (int i = 0; i < lanes; ++i)
      out.terms[i] = {terms[0][i], terms[1][i], terms[2][i], terms[3][i]};
    bool all_valid = true;
    for (int i = 0; unused && i < count; ++i) {
      if (used[i]) continue;
      const Token token(tokens, p.x.width, first + i);
      out.set(i, token.skip());
      skip_stats(p.stats, first + i, token);
      all_valid &= !token.counts;
    }
    return all_valid;
  }

  static void gradient(const Rows& from, const Rows& to, const Factors& given, int64_t first,
                       int count, const int32_t* labels, const TokenTerms* terms) {
    const Factors f = given;
    const Tile<Format> x(from, first, count), grad(to, first, count);
    alignas(64) int32_t label[kTile];
    alignas(64) float g[kTile], top[kTile], dense[kTile], smooth[kTile], at_label[kTile];
    if (f.upstream.data && f.upstream.stride) {
      for (int i = 0; i < count; ++i) g[i] = token_factor(f.upstream, f.divisor, 0, first + i);
    } else {
      const float shared = token_factor(f.upstream, f.divisor, 0, 0);
      for (int i = 0; i < count; ++i) g[i] = shared;
    }
    if (has_whole_vectors(from) && to.stride_v == 1) {  // and a map has no scalar work to spare
      for (int i = 0; i < count; ++i) {
        OneRow<Format>::write_gradient(x.row(i), grad.row(i), f, labels[i] < 0 ? 0 : g[i],
                                       labels[i], terms[i]);
      }
      return;
    }
    for (int i = 0; i < count; ++i) {
      const TokenTerms t = terms[i];
      label[i] = labels[i] | -int32_t(g[i] == 0), top[i] = t.top;  // -1 for a row of zeros
      dense[i] = g[i] * t.dense, smooth[i] = g[i] * t.smooth, at_label[i] = g[i] * t.label;
    }
    for (int i = count; i < x.vectors * kLanes; ++i) {
      label[i] = -1, top[i] = dense[i] = smooth[i] = at_label[i] = 0;
    }
    const auto fill = [&](auto plain) {
      for (int64_t v = 0; v < x.width; ++v) {
        const float w = f.class_weight ? f.class_weight[v] : 1.0f;
        const auto value = [&](int i, Floats raw) __attribute__((always_inline)) {
          const Logit logit = plain ? Logit{raw, {}} : transform(f.options, raw);
          Floats other = exp_bounded(logit.z - load<Floats>(top + i)) * load<Floats>(dense + i);
          if (!plain) other = (other - load<Floats>(smooth + i) * w) * logit.slope;
          const Ints own = load<Ints>(label + i);
          other = own < 0 ? Floats{} : other;
          return own == int32_t(v) ? load<Floats>(at_label + i) : other;
        };
        if (x.solid && grad.solid) {
          const auto* source = x.run(v);
          auto* sink = grad.run(v);
#pragma GCC unroll 4
          for (int j = 0, i = 0; j < kTileVectors; ++j, i += kLanes) {
            x.prefetch(j, v), grad.prefetch(j, v);
            const Floats raw = Format::widen(load<typename Format::Packed>(source + i));
            store(sink + i, Format::narrow(value(i, raw)));
          }
        } else {
          for (int j = 0; j < x.vectors; ++j) grad.write(j, v, value(j * kLanes, x.read(j, v)));
        }
      }
    };
    const bool plain = is_plain(f.options) && f.options.smoothing == 0;
    plain ? fill(std::true_type{}) : fill(std::false_type{});
  }
};

// The tokens in each of at most this many tasks.
FASTCTC_INLINE int64_t task_size(const Rows& x, int64_t tasks) {
  const int64_t least = max(ceil_div(kMinTaskElements, x.width), ceil_div(x.batch * x.time, tasks));
  return takes_row_per_lane(x) ? round_up(least, kTile) : least;
}

// Calls visit(Group{}, task, first, count) on all tokens.
template <class F>
void for_each_group(const Rows& x, bool one_by_one, int64_t tasks, int threads, F visit) {
  const int64_t tokens = x.batch * x.time, share = task_size(x, tasks);
  const auto run = [&](auto group) {
    constexpr int kSize = decltype(group)::kSize;
    parallel_for(ceil_div(tokens, share), threads, [&](int64_t task, int) {
      const int64_t end = min((task + 1) * share, tokens);
      for (int64_t i = task * share; i < end; i += kSize) {
        visit(group, task, i, int(min<int64_t>(kSize, end - i)));
      }
    });
  };
  with_format(x.dtype, [&](auto format) {
    takes_row_per_lane(x) && !one_by_one ? run(RowPerLane<decltype(format)>{})
                                         : run(OneRow<decltype(format)>{});
  });
}

}  // namespace

bool token_total(const TokenTotalParams& q, int threads) {
  const TokenLossParams& p = q.each;
  // The tasks depend on the shape alone, and so does the order of the sums.
  const int64_t tasks = ceil_div(p.x.batch * p.x.time, task_size(p.x, kMaxTasks));
  double losses[kMaxTasks], weights[kMaxTasks];
  for (int64_t task = 0; task < tasks; ++task) losses[task] = weights[task] = 0;
  bool all_valid = true;
  const auto visit = [&](auto group, int64_t task, int64_t first, int count) {
    Results<decltype(group)::kSize> r;
    if (!group.loss(p, first, count, r)) __atomic_store_n(&all_valid, false, __ATOMIC_RELAXED);
    copy_if_wanted(p.loss, first, r.loss, count), copy_if_wanted(p.weight, first, r.weight, count);
    copy_if_wanted(p.labels, first, r.label, count), copy_if_wanted(p.terms, first, r.terms, count);
    losses[task] += sum_of(r.loss, count), weights[task] += sum_of(r.weight, count);
  };
  for_each_group(p.x, p.stats_upstream != nullptr, kMaxTasks, threads, visit);
  if (!q.loss) return all_valid;
  double loss = 0, weight = 0;
  for (int64_t task = 0; task < tasks; ++task) loss += losses[task], weight += weights[task];
  const float divisor = q.normalizer ? *q.normalizer : q.divisor ? as_total_weight(weight) : 1.0f;
  if (q.divisor) *q.divisor = divisor;
  *q.loss = divisor == 0 ? 0.0f : float(loss / divisor);
  return all_valid;
}

void token_gradient(const TokenGradientParams& p, int threads) {
  if (p.grad.data != p.x.data) ask_for_huge_pages(p.grad);
  const Factors factors{p.class_weight, p.upstream, p.divisor, p.options, p.of_stats};
  // Long runs, or two threads would wait for the same fresh huge page.
  for_each_group(p.x, p.of_stats, threads * kTasksPerThread, threads,
                 [&](auto group, int64_t, int64_t first, int count) {
                   group.gradient(p.x, p.grad, factors, first, count, p.labels + first,
                                  p.terms + first);
                 });
}

// A group's logits are still in cache when they become its gradient.
void token_chunk(const TokenChunkParams& q, int threads) {
  const TokenLossParams& p = q.each;
  const float* class_weight = p.options.smoothing != 0 ? p.tokens.class_weight : nullptr;
  const Factors factors{class_weight, q.upstream, q.divisor, p.options,
                        p.stats_upstream != nullptr};
  const auto visit = [&](auto group, int64_t, int64_t first, int count) {
    Results<decltype(group)::kSize> r;
    group.loss(p, first, count, r);
    copy_if_wanted(p.loss, first, r.loss, count);
    if (q.with_gradient) group.gradient(p.x, p.x, factors, first, count, r.label, r.terms);
  };
  for_each_group(p.x, p.stats_upstream != nullptr, kMaxTasks, threads, visit);
}

}  // namespace fastctc::cpu::FASTCTC_ISA
