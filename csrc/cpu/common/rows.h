// What the kernels over vocabulary-wide rows are made of: a running log-sum-exp, and a map.
#pragma once

#include "cpu/common/parallel.h"
#include "cpu/common/row_memory.h"

namespace fastctc::cpu::FASTCTC_ISA {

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
FASTCTC_INLINE void prefetch_ahead(const Row<Format>& x, int64_t v,
                                   int64_t bytes = kPrefetchBytes) {
  __builtin_prefetch(reinterpret_cast<const char*>(x.data + v) + bytes);
}

// sum = sum exp(x - top) over the blocks so far.
struct RunningSum {
  // Starting from the lowest finite number keeps x - top from being -inf + inf. NaN passes the
  // maximum by and is caught by the sum.
  Floats tops = splat(-__FLT_MAX__);
  float top = -__FLT_MAX__;
  double sum = 0;
  int64_t ahead = kPrefetchBytes;  // from an element to one that will be needed soon

  // Adds the whole vectors of x from `start` to `end`, and `tail` unless it is null.
  template <class Format>
  FASTCTC_INLINE void add(const Row<Format>& x, int64_t start, int64_t end, const Floats* tail) {
    Floats odd = tail ? max(*tail, tops) : tops;  // a second chain hides the latency of the first
    int64_t v = start;
    for (; v + kLanes < end; v += 2 * kLanes) {
      tops = max(x.read(v), tops);
      odd = max(x.read(v + kLanes), odd);
    }
    tops = max(v < end ? max(x.read(v), odd) : odd, tops);
    const auto add_block = [&](auto term) __attribute__((always_inline)) {
      Floats sums = tail ? term(*tail - top) : Floats{};
#pragma GCC unroll 2
      for (int64_t v = start; v < end; v += kLanes) {
        prefetch_ahead(x, v, ahead);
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
  }

  FASTCTC_INLINE float log_sum() const { return float(__builtin_log(sum)); }
};

template <class Format>
FASTCTC_INLINE RunningSum sum_exp(const Row<Format> x, int64_t ahead = kPrefetchBytes) {
  const int64_t body = x.width / kLanes * kLanes;
  const Floats tail = body < x.width ? x.read_tail() : splat(-kInf);
  RunningSum sum;
  sum.ahead = ahead;
  int64_t start = 0;
  do {
    const int64_t end = min(start + kBlock, body);
    sum.add(x, start, end, end == body && body < x.width ? &tail : nullptr);
    start = end;
  } while (start < body);
  return sum;
}

template <class Format>
FASTCTC_INLINE void write_stats(const Row<Format> x, float* stats, int64_t ahead = kPrefetchBytes) {
  const RunningSum sum = sum_exp(x, ahead);
  stats[0] = sum.top;
  stats[1] = sum.log_sum();
}

// out = f(x, others...), element by element. `out` may be one of the inputs.
template <class Out, class F, class In, class... Others>
FASTCTC_INLINE void map_row(const Out out, F f, const In x, const Others... others) {
  if (x.width < kLanes) {
    return out.place(x.width, [](int i) { return i; }, f(x.read_tail(), others.read_tail()...));
  }
  const int64_t last = x.width - kLanes;  // the last vector may overlap the one before
  const Floats tail = f(x.read(last), others.read(last)...);
#pragma GCC unroll 2
  for (int64_t v = 0; v < last; v += kLanes) {
    prefetch_ahead(x, v);
    prefetch_ahead(out, v);
    out.write(v, f(x.read(v), others.read(v)...));
  }
  out.write(last, tail);
}

template <class Format>
FASTCTC_INLINE void clear_row(const Row<Format> row) {
  if (row.stride == 1) return (void)__builtin_memset(row.data, 0, row.width * sizeof *row.data);
  for (int64_t v = 0; v < row.width; ++v) row.data[v * row.stride] = 0;
}

}  // namespace fastctc::cpu::FASTCTC_ISA
