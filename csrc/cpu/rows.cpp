// The rows primitive: the log-sum-exp of vocabulary-wide rows, and their gradient.
//
//   stats = (m, s) with m = max x and s = log sum exp(x - m)
//   grad  = g * (exp(x - m - s) - posterior), the posterior being zero outside a few columns
//
// Each kernel reads an element from memory once and takes one exponential of it (about 14 vector
// operations); the gradient also writes it once. Rows in cache are bound by the exponential, larger
// inputs by memory and by the first touch of the gradient's pages.
#include "cpu/isa.h"
#include "cpu/parallel.h"
#include "cpu/row_io.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

// A block is read twice, the second time from L1. Its sum is short enough for float32.
constexpr int64_t kBlock = 512;
constexpr int64_t kPrefetchBytes = 2048;
constexpr int64_t kMinTaskElements = 1 << 14;
constexpr int64_t kTasksPerThread = 16;
static_assert(kBlock % kLanes == 0);

// Calls visit(b, t) for every row, each thread in runs that follow the memory order of `rows`.
template <class F>
void for_each_row(const Rows& rows, int threads, F visit) {
  const int64_t count = rows.batch * rows.time;
  if (count == 0) return;
  const bool time_major = rows.stride_t > rows.stride_b;
  const int64_t inner = time_major ? rows.batch : rows.time;
  const int64_t run =
      max(ceil_div(kMinTaskElements, rows.width), ceil_div(count, threads * kTasksPerThread));
  parallel_for(ceil_div(count, run), threads, [&](int64_t task, int) {
    int64_t i = task * run / inner, j = task * run % inner;
    for (int64_t left = min(run, count - task * run); left > 0; --left) {
      visit(time_major ? j : i, time_major ? i : j);
      if (++j == inner) j = 0, ++i;
    }
  });
}

template <class Format>
FASTCTC_INLINE void prefetch_ahead(const Row<Format>& x, int64_t v) {
  __builtin_prefetch(reinterpret_cast<const char*>(x.data + v) + kPrefetchBytes);
}

template <class Format>
FASTCTC_INLINE void log_sum_exp(const Row<Format> x, float* stats) {
  const int64_t body = x.width / kLanes * kLanes;
  const Floats tail = body < x.width ? x.read_tail() : splat(-kInf);
  // Starting from the lowest finite number keeps x - top from being -inf + inf. NaN passes the
  // maximum by and is caught by the sum.
  Floats tops = max(tail, splat(-__FLT_MAX__));
  float top = -__FLT_MAX__;
  double sum = 0;
  int64_t start = 0;
  do {
    const int64_t end = min(start + kBlock, body);
    Floats odd = tops;  // a second chain hides the latency of the first
    int64_t v = start;
    for (; v + kLanes < end; v += 2 * kLanes) {
      tops = max(x.read(v), tops);
      odd = max(x.read(v + kLanes), odd);
    }
    tops = max(v < end ? max(x.read(v), odd) : odd, tops);
    const auto add_block = [&](auto term) __attribute__((always_inline)) {
      Floats sums = end == body && body < x.width ? term(tail - top) : Floats{};
#pragma GCC unroll 2
      for (int64_t v = start; v < end; v += kLanes) {
        prefetch_ahead(x, v);
        sums += term(x.read(v) - top);
      }
      sum += fold_sum(sums);
    };
    if (any(tops > top)) {
      const float higher = fold_max(tops);
      if (sum != 0) sum *= __builtin_exp(double(top) - higher);
      top = higher;
      // The maximum's term is counted apart. In float32 that 1 would swallow the small terms, which
      // are all that the loss of a confident model is made of.
      Ints ones{};
      add_block([&](Floats gap) {
        ones -= gap == 0;
        return gap == 0 ? Floats{} : exp_bounded(gap);
      });
      sum += fold_sum(__builtin_convertvector(ones, Floats));
    } else {
      add_block([](Floats gap) { return exp_bounded(gap); });
    }
    start = end;
  } while (start < body);
  stats[0] = top;
  stats[1] = float(__builtin_log(sum));
}

// grad = f(x), element by element.
template <class Format, class F>
FASTCTC_INLINE void map_row(const Row<Format> x, const Row<Format> grad, F f) {
  if (x.width < kLanes) {
    return grad.place(x.width, [](int i) { return i; }, f(x.read_tail()));
  }
  const int64_t last = x.width - kLanes;  // the last vector may overlap the one before
  const Floats tail = f(x.read(last));
#pragma GCC unroll 2
  for (int64_t v = 0; v < last; v += kLanes) {
    prefetch_ahead(x, v);
    prefetch_ahead(grad, v);
    grad.write(v, f(x.read(v)));
  }
  grad.write(last, tail);
}

template <class Format>
FASTCTC_INLINE void clear_row(const Row<Format> grad) {
  __builtin_memset(grad.data, 0, grad.width * sizeof *grad.data);
}

template <class Format>
FASTCTC_INLINE void gradient_row(const RowGradientParams& p, int64_t b, int64_t t) {
  const Row<Format> x(p.x, b, t), grad(p.grad, b, t);
  const float upstream = p.upstream[b * p.upstream_stride];
  if (t >= p.frames[b] || upstream == 0 || p.scale[b] == 0) return clear_row(grad);
  const float g = upstream * p.scale[b];
  if (g != g) return map_row(x, grad, [](Floats) { return splat(kNan); });

  const int64_t row = b * p.x.time + t;
  const float top = p.stats ? p.stats[2 * row] : 0.0f;
  const float share = p.stats ? __builtin_expf(-p.stats[2 * row + 1]) : 1.0f;
  const int32_t* columns = p.columns + b * p.max_columns;
  const float* posterior = p.posterior + row * p.max_columns;
  const int64_t count = count_columns(columns, p.max_columns);
  for (int64_t u = 0; u < count; u += 64 / sizeof(float)) __builtin_prefetch(posterior + u);
  const auto softmax = [top, share](Floats v) { return exp(v - top) * share; };
  if (p.dense) {
    map_row(x, grad, [top, factor = g * share](Floats v) { return exp(v - top) * factor; });
  } else {
    clear_row(grad);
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
      store(values + u, p.dense ? softmax(load<Floats>(values + u)) : Floats{});
    }
    for (int64_t u = 0; u < n; ++u) values[u] = (values[u] - posterior[first + u]) * g;
    for (int64_t u = 0; u < n; u += kLanes) {
      grad.place(n - u, [&](int i) { return at[u + i]; }, load<Floats>(values + u));
    }
  }
}

// The first touch of a large fresh tensor costs more in 4 KiB pages than computing it does.
void ask_for_huge_pages([[maybe_unused]] const Rows& dense) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kPage = 2 << 20;
  const int64_t bytes =
      dense.batch * dense.time * dense.width * (dense.dtype == Dtype::float32 ? 4 : 2);
  if (bytes < 2 * kPage) return;
  const auto start = reinterpret_cast<int64_t>(dense.data);
  const int64_t first = round_up(start, kPage), end = (start + bytes) / kPage * kPage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);  // a hint: it may fail
#endif
}

}  // namespace

void row_stats(const RowStatsParams& p, int threads) {
  with_format(p.x.dtype, [&](auto format) {
    for_each_row(p.x, threads, [&](int64_t b, int64_t t) {
      if (t >= p.frames[b]) return;
      log_sum_exp(Row<decltype(format)>(p.x, b, t), p.stats + 2 * (b * p.x.time + t));
    });
  });
}

void row_gradient(const RowGradientParams& p, int threads) {
  ask_for_huge_pages(p.grad);
  with_format(p.x.dtype, [&](auto format) {
    for_each_row(p.grad, threads,
                 [&](int64_t b, int64_t t) { gradient_row<decltype(format)>(p, b, t); });
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
