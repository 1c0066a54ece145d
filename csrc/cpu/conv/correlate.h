// The correlation of a window of lines with any number of taps.
#pragma once

#include "cpu/conv/task.h"

namespace fastctc::cpu::FASTCTC_ISA {

// Memory to fetch during a correlation, whose arithmetic hides the wait. It is asked for a few
// lines at a time: a burst would fill the queue of cache misses, and stall the arithmetic behind
// it.
struct Fetches {
  static constexpr int kPiece = 256;  // bytes
  static constexpr int kIntoL2 = 2;
  static constexpr int kFrames = 2 * kTile;
  const char* pieces[kFrames * kStrip * sizeof(float) / kPiece];
  static_assert(4 * kRun <= kFrames);  // forward fetches a run of four tensors
  int count = 0;

  // The strip in `frames` frames from t on. All calls together may ask for kFrames.
  FASTCTC_INLINE void add(Channels strip, const Rows& rows, int64_t b, int64_t t, int frames) {
    if (!rows.data || rows.stride_v != 1) return;
    const int64_t bytes = strip.bytes(rows), end = min(t + frames, rows.time);
    for (; t < end; ++t) {
      const char* start = strip.address(rows, b, t);
      for (int64_t i = 0; i < bytes; i += kPiece) pieces[count++] = start + i;
    }
  }

  // Hands them out evenly over `turns` calls.
  struct Turns {
    const char *const *next, *const *end;
    int each;

    FASTCTC_INLINE void operator()() {
      for (int i = 0; i < each && next < end; ++i, ++next) {
        for (int line = 0; line < kPiece; line += 64) __builtin_prefetch(*next + line, 0, kIntoL2);
      }
    }
  };
  FASTCTC_INLINE Turns over(int64_t turns) const {
    return {pieces, pieces + count, int(ceil_div(count, turns))};
  }
};

// sums[r] += w[k * Step] * x[r + k] for k < Taps. Each vector of x is loaded once.
template <int Taps, int Step, int Run>
FASTCTC_INLINE void add_taps(Floats (&sums)[Run], const Line* w, const Line* x, int c) {
  asm("" : "+r"(x));  // or GCC carries lines from one call to the next, and spills the sums
  Floats weights[Taps];
#pragma GCC unroll 4
  for (int k = 0; k < Taps; ++k) weights[k] = load<Floats>(w[k * Step] + c);
#pragma GCC unroll 16
  for (int j = 0; j < Run + Taps - 1; ++j) {
    Floats value = load<Floats>(x[j] + c);
#if defined(__AVX512F__) || (defined(__AVX2__) && FASTCTC_LANES == 8)
    asm("" : "+v"(value));  // or the compiler loads it again in each multiply-add
#endif
#pragma GCC unroll 4
    for (int k = 0; k < Taps; ++k) {
      if (j - k >= 0 && j - k < Run) sums[j - k] += weights[k] * value;
    }
  }
}

// done(r, c, sum over k < taps of w[k * Step][c] * x[r + k][c]), for r < Run and c < width.
template <int Run, int Step, class F>
FASTCTC_INLINE void correlate(const Line* w, int taps, const Line* x, int width,
                              Fetches::Turns& fetch, F done) {
  for (int c = 0; c < width; c += kLanes) {
    fetch();
    Floats sums[Run] = {};
    int k = 0;
#pragma GCC unroll 1
    for (; k + 4 <= taps; k += 4) add_taps<4, Step>(sums, w + k * Step, x + k, c);
    if (taps - k == 3) add_taps<3, Step>(sums, w + k * Step, x + k, c);
    if (taps - k == 2) add_taps<2, Step>(sums, w + k * Step, x + k, c);
    if (taps - k == 1) add_taps<1, Step>(sums, w + k * Step, x + k, c);
#pragma GCC unroll 8
    for (int r = 0; r < Run; ++r) done(r, c, sums[r]);
  }
}

template <int Step>
__attribute__((noinline)) void convolve_run(const Line* w, int taps, const Line* x, int width,
                                            const Fetches& fetches, Line* out) {
  Fetches::Turns fetch = fetches.over(ceil_div(width, kLanes));
  correlate<kRun, Step>(w, taps, x, width, fetch,
                        [=](int r, int c, Floats y) { store(out[r] + c, y); });
}

// Adds to whole runs of dw, so up to kRun - 1 lines past the last tap get meaningless sums.
inline __attribute__((noinline)) void add_weight_gradient(const Line* dy, int frames, const Line* n,
                                                          int taps, int width,
                                                          const Fetches& fetches, Line* dw) {
  Fetches::Turns fetch = fetches.over(ceil_div(taps, kRun) * ceil_div(width, kLanes));
  for (int k = 0; k < taps; k += kRun) {
    const auto add = [=](int r, int c, Floats sum) {
      store(dw[k + r] + c, load<Floats>(dw[k + r] + c) + sum);
    };
    if (taps - k > kRun / 2) {
      correlate<kRun, 1>(dy, frames, n + k, width, fetch, add);
    } else {
      correlate<kRun / 2, 1>(dy, frames, n + k, width, fetch, add);
    }
  }
}

}  // namespace fastctc::cpu::FASTCTC_ISA
