// The rows primitive: the log-sum-exp of vocabulary-wide rows, and their gradient.
//
//   stats = (m, s) with m = max x and s = log sum exp(x - m)
//   grad  = g * (exp(x - m - s) - posterior), the posterior being zero outside a few columns
//
// Each kernel reads an element from memory once and takes one exponential of it (about 14 vector
// operations); the gradient also writes it once. Rows in cache are bound by the exponential, larger
// inputs by memory and by the first touch of the gradient's pages.
#include "cpu/common/row_per_lane.h"
#include "cpu/instruction_set.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int64_t kShortRow = 64, kShortFrames = 16;

// Writes g * exp(x), which is right if the row is normalised, and returns whether it is.
template <class Format>
FASTCTC_INLINE bool write_as_normalised(const Row<Format> grad, const Row<Format> x, float g) {
  const int64_t body = x.width / kLanes * kLanes;
  double total = 0;
  for (int64_t start = 0; start < body; start += kBlock) {
    const int64_t end = min(start + kBlock, body);
    Floats sums{};
    for (int64_t v = start; v < end; v += kLanes) {
      prefetch_ahead(x, v);
      prefetch_ahead(grad, v);
      const Floats probabilities = exp(x.read(v));
      sums += probabilities;
      grad.write(v, probabilities * g);
    }
    total += fold_sum(sums);
  }
  if (body < x.width) {
    const Floats probabilities = exp(x.read_some(body));
    total += fold_sum(probabilities);
    grad.place(x.width - body, [=](int i) { return body + i; }, probabilities * g);
  }
  return __builtin_fabs(total - 1) <= kNormalisedWithin;
}

template <class Format>
FASTCTC_INLINE void gradient_row(const RowGradientParams& p, int64_t b, int64_t t) {
  const Row<Format> x(p.x, b, t), grad(p.grad, b, t);
  const float upstream = p.upstream.data[b * p.upstream.stride];
  if (t >= p.frames[b] || upstream == 0 || p.scale[b] == 0) return clear_row(grad);
  const float g = upstream * p.scale[b];
  if (g != g) return map_row(grad, [](Floats) { return splat(kNan); }, x);

  const bool by_sum = p.dense == DenseFrames::normalised;
  const bool dense = by_sum ? write_as_normalised(grad, x, g) : p.dense == DenseFrames::all;
  const int64_t row = b * p.x.time + t;
  const float top = p.stats ? p.stats[2 * row] : 0.0f;
  const float share = p.stats ? __builtin_expf(-p.stats[2 * row + 1]) : 1.0f;
  const int32_t* columns = p.columns + b * p.max_columns;
  const float* posterior = p.posterior + row * p.max_columns;
  const int64_t count = count_columns(columns, p.max_columns);
  for (int64_t u = 0; u < count; u += 64 / sizeof(float)) __builtin_prefetch(posterior + u);
  const auto softmax = [top, share](Floats v) { return exp(v - top) * share; };
  if (!dense) {
    clear_row(grad);
  } else if (!by_sum) {
    map_row(grad, [top, factor = g * share](Floats v) { return exp(v - top) * factor; }, x);
  }

  // The label columns are written again, so that their difference is rounded only once. Gathering
  // them first, in a loop of its own, lets the cache misses overlap.
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t n = min(kBlock, count - first);
    const int32_t* at = columns + first;
    alignas(64) float values[kBlock];
    for (int64_t u = 0; u < n; u += kLanes) {
      store(values + u, x.pick(n - u, [&](int i) { return at[u + i]; }));
    }
    for (int64_t u = 0; u < n; u += kLanes) {
      store(values + u, dense ? softmax(load<Floats>(values + u)) : Floats{});
    }
    for (int64_t u = 0; u < n; ++u) values[u] = (values[u] - posterior[first + u]) * g;
    for (int64_t u = 0; u < n; u += kLanes) {
      grad.place(n - u, [&](int i) { return at[u + i]; }, load<Floats>(values + u));
    }
  }
}

// Up to kShortFrames short rows of a sample. Their posteriors are spread out first, so that each
// row is written once, and does not wait for those stores.
template <class Format>
void short_rows(const RowGradientParams& p, int64_t b, int64_t begin, int64_t end) {
  const float upstream = p.upstream.data[b * p.upstream.stride], g = upstream * p.scale[b];
  const bool is_usual = upstream != 0 && p.scale[b] != 0 && g == g;
  const int64_t frames = is_usual ? max<int64_t>(min<int64_t>(end, p.frames[b]) - begin, 0) : 0;
  const int64_t width = p.x.width, first_row = b * p.x.time + begin;
  const int32_t* columns = p.columns + b * p.max_columns;
  const int64_t count = count_columns(columns, p.max_columns);

  float spread[kShortFrames * kShortRow];
  __builtin_memset(spread, 0, frames * width * sizeof(float));
  for (int64_t i = 0; i < frames; ++i) {
    const float* posterior = p.posterior + (first_row + i) * p.max_columns;
    for (int64_t u = 0; u < count; ++u) spread[i * width + columns[u]] = posterior[u];
  }
  for (int64_t i = 0; i < frames; ++i) {
    const Row<Format> x(p.x, b, begin + i), grad(p.grad, b, begin + i);
    const Row<Float32> posterior(spread + i * width, width);
    if (p.dense == DenseFrames::normalised ? write_as_normalised(grad, x, g)
                                           : p.dense == DenseFrames::all) {
      const float top = p.stats ? p.stats[2 * (first_row + i)] : 0.0f;
      const float share = p.stats ? __builtin_expf(-p.stats[2 * (first_row + i) + 1]) : 1.0f;
      map_row(
          grad, [=](Floats v, Floats q) { return (exp(v - top) * share - q) * g; }, x, posterior);
    } else {
      map_row(grad, [=](Floats q) { return q == 0 ? Floats{} : -q * g; }, posterior);
    }
  }
  for (int64_t t = begin + frames; t < end; ++t) gradient_row<Format>(p, b, t);
}

// The stats of up to kTile frames of one sample.
template <class Format>
void tile_stats(const RowStatsParams& p, int64_t first, int count) {
  const Tile<Format> x(p.x, first, count);
  LaneSums sums[kTileVectors];
  scan_tile(x, [](Floats v) { return v; }, nullptr, nullptr, sums);
  for (int j = 0; j < x.vectors; ++j) {
    const Floats log_sum = log1p(sums[j].others);
    float* stats = p.stats + 2 * (first + j * kLanes);
    for (int i = 0; i < min(kLanes, count - j * kLanes); ++i) {
      stats[2 * i] = sums[j].top[i], stats[2 * i + 1] = log_sum[i];
    }
  }
}

}  // namespace

bool stats_take_row_per_lane(const Rows& x) { return x.time >= 16 && takes_row_per_lane(x); }

void sample_stats(const RowStatsParams& p, int64_t b, int64_t begin, int64_t end) {
  end = min<int64_t>(end, p.frames[b]);
  with_format(p.x.dtype, [&](auto format) {
    for (int64_t t = begin; t < end; t += kTile) {
      tile_stats<decltype(format)>(p, b * p.x.time + t, int(min<int64_t>(kTile, end - t)));
    }
  });
}

void row_stats(const RowStatsParams& p, int threads) {
  if (stats_take_row_per_lane(p.x)) {
    const int64_t tiles = ceil_div(p.x.time, kTile);
    const bool large = p.x.batch * p.x.time * p.x.width > kMinTaskElements;
    return parallel_for(p.x.batch * tiles, large ? threads : 1, [&](int64_t task, int) {
      sample_stats(p, task / tiles, task % tiles * kTile, (task % tiles + 1) * kTile);
    });
  }
  with_format(p.x.dtype, [&](auto format) {
    for_each_row(p.x, threads, [&](int64_t b, int64_t t) {
      if (t >= p.frames[b]) return;
      write_stats(Row<decltype(format)>(p.x, b, t), p.stats + 2 * (b * p.x.time + t));
    });
  });
}

void row_gradient(const RowGradientParams& p, int threads) {
  ask_for_huge_pages(p.grad);
  with_format(p.x.dtype, [&](auto format) {
    using Format = decltype(format);
    if (p.x.width > kShortRow) {
      return for_each_row(p.grad, threads,
                          [&](int64_t b, int64_t t) { gradient_row<Format>(p, b, t); });
    }
    Rows runs = p.grad;
    runs.time = ceil_div(runs.time, kShortFrames), runs.width *= kShortFrames;
    for_each_row(runs, threads, [&](int64_t b, int64_t run) {
      short_rows<Format>(p, b, run * kShortFrames, min((run + 1) * kShortFrames, p.x.time));
    });
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
