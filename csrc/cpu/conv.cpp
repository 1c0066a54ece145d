// The conv primitive. With d the upstream gradient after dropout, and dy = d * act(gate):
//
//   y[t]  = bias + sum over k of w[k] n[t + k - left]       grad gate = d y act'(gate)
//   dn[t] = sum over k of w[K - 1 - k] dy[t + k - right]    grad bias = sum over t of dy[t]
//   dw[k] = sum over t of dy[t] n[t + k - left]
//
// All three sums are one correlation, K multiply-adds to an element. The residual is 1 more in
// w[left]. A task takes a strip of channels through a run of tiles of frames. It stages n and dy
// once, as float32, in windows that stay in cache, and carries their last K - 1 frames to the next
// tile. So each tensor crosses the memory bus once, besides the norm's own passes.
#include "cpu/conv_io.h"
#include "cpu/conv_math.h"
#include "cpu/conv_norm.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int kStrip = 512;          // channels
constexpr int kPitch = kStrip + 16;  // of scratch rows, so that a column uses every cache set
constexpr int kTile = 32;            // frames
constexpr int kRun = 8;              // sums in registers
constexpr int kAhead = 1;            // frames between a prefetch and its use
constexpr int64_t kTasksPerThread = 8;
static_assert(kStrip % kLanes == 0 && kTile % kRun == 0);

using Line = float[kPitch];

// Memory to fetch during a correlation, whose arithmetic hides the wait. It is asked for a few
// lines at a time: a burst would fill the queue of cache misses, and stall the arithmetic behind
// it.
struct Fetches {
  static constexpr int kPiece = 256;  // bytes
  static constexpr int kIntoL2 = 2;
  const char* pieces[kTile * kStrip * sizeof(float) / kPiece];
  static_assert(3 * kRun <= kTile);  // forward fetches a run of three tensors
  int count = 0;

  // The strip in `frames` frames from t on. All calls together may ask for kTile frames.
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
__attribute__((noinline)) void add_weight_gradient(const Line* dy, int frames, const Line* n,
                                                   int taps, int width, const Fetches& fetches,
                                                   Line* dw) {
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

// Tasks are strips times groups. A group is a range of the batch's tiles.
struct Plan {
  int64_t strips, tiles_per_sample, tiles, groups;

  Plan(const Rows& x, int threads)
      : strips(ceil_div(x.width, kStrip)),
        tiles_per_sample(ceil_div(x.time, kTile)),
        tiles(x.batch * tiles_per_sample),
        groups(min(tiles, threads == 1 ? 1 : ceil_div(threads * kTasksPerThread, strips))) {}
};

// One thread's memory. A window has room for the lines that a last, partial run reads.
struct Workspace {
  Line *weights, *n, *dy, *gate_factor, *results;
  float *bias, *norm_weight, *norm_bias, *keys, *first_buffer, *second_buffer;

  Workspace(int taps, bool backward, Arena& arena) {
    const int window = kTile + taps - 1 + kRun;
    weights = arena.take<Line>(taps);
    n = arena.take<Line>(window);
    dy = backward ? arena.take<Line>(window) : nullptr;
    gate_factor = backward ? arena.take<Line>(window) : nullptr;
    results = arena.take<Line>(kRun);
    Line* lines = arena.take<Line>(6);
    bias = lines[0], norm_weight = lines[1], norm_bias = lines[2], keys = lines[3];
    first_buffer = lines[4], second_buffer = lines[5];
  }

  static int64_t bytes(int taps, bool backward) {
    Arena arena{0};
    Workspace(taps, backward, arena);
    return arena.used;
  }
};

struct Tile {
  int64_t b, start;
  Sample sample;
  int frames;    // that count
  bool follows;  // the tile that the windows hold
};

// What a task does in both directions.
struct Task : Workspace {
  const ConvParams& p;
  const Channels strip;
  const int width;

  Task(const ConvParams& p, int64_t strip_index, bool backward, Arena arena)
      : Workspace(p.taps, backward, arena),
        p(p),
        strip{strip_index * kStrip, min<int64_t>(kStrip, p.x.width - strip_index * kStrip)},
        width(strip.count) {
    for (int k = 0; k < p.taps; ++k) strip.read(p.weight, weights[k], p.taps, k);
    for (int c = 0; p.residual && c < width; ++c) weights[p.left][c] += 1;
    strip.read(p.bias, bias);
    strip.read(p.norm_weight, norm_weight);
    strip.read(p.norm_bias, norm_bias);
  }

  // Calls visit(tile) for the tiles with frames that count, and clear(b, t) for the other frames.
  template <class F, class G>
  void for_each_tile(const Plan& plan, int64_t group, F visit, G clear) const {
    const int64_t first = plan.tiles * group / plan.groups;
    for (int64_t i = first; i < plan.tiles * (group + 1) / plan.groups; ++i) {
      const int64_t b = i / plan.tiles_per_sample, start = i % plan.tiles_per_sample * kTile;
      const Sample sample(p, b);
      const int64_t end = min(start + kTile, p.x.time), live = max(start, min(end, sample.frames));
      const bool follows = i > first && start > 0;
      for (int c = 0; p.seed && !follows && c < width; c += kLanes) {
        store(keys + c, dropout_keys(*p.seed, b, strip.first + c));
      }
      if (live > start) visit(Tile{b, start, sample, int(live - start), follows});
      for (int64_t t = live; t < end; ++t) clear(b, t);
    }
  }

  void carry(Line* window, const Tile& tile, int lines) const {
    if (tile.follows) __builtin_memmove(window, window + kTile, lines * sizeof(Line));
  }

  // Makes line i of a window frame tile.start + i - before, which stage(i, t) writes if it counts.
  template <class F>
  FASTCTC_INLINE void slide(Line* window, const Tile& tile, int before, F stage) const {
    carry(window, tile, p.taps - 1);
    for (int i = tile.follows ? p.taps - 1 : 0; i < tile.frames + p.taps - 1; ++i) {
      const int64_t t = tile.start + i - before;
      if (t >= 0 && t < tile.sample.frames) {
        stage(i, t);
      } else {
        __builtin_memset(window[i], 0, kStrip * sizeof(float));
      }
    }
  }

  // Calls f with the function that applies a frame's dropout to the vector at channel c.
  template <class F>
  FASTCTC_INLINE void with_dropout(const Tile& tile, int64_t t, F f) const {
    const Floats kept = splat(tile.sample.factor * p.kept_scale), dropped = kept * 0;
    if (!p.seed) return f([kept](int, Floats v) { return v * kept; });
    f([=, keys = keys, threshold = p.threshold](int c, Floats v) __attribute__((always_inline)) {
      return v * (dropout_draws(load<Bits>(keys + c), t) < threshold ? dropped : kept);
    });
  }

  void stage_input(const Tile& tile) const {
    slide(n, tile, p.left, [&](int i, int64_t t) {
      strip.prefetch(p.x, tile.b, t + kAhead);
      float* to = n[i];
      const float *x = strip.read(p.x, tile.b, t, to), *gain = norm_weight, *shift = norm_bias;
      const int count = width;
      if (!p.stats) {
        for (int c = 0; x != to && c < count; c += kLanes) store(to + c, load<Floats>(x + c));
        return;
      }
      const float* stats = p.stats + 2 * (tile.b * p.x.time + t);
      const float mean = stats[0], scale = stats[1];
      x = activate(p.activation, x, count, to);
      for (int c = 0; c < count; c += kLanes) {
        const Floats standard = (load<Floats>(x + c) - mean) * scale;
        store(to + c, standard * load<Floats>(gain + c) + load<Floats>(shift + c));
      }
    });
  }

  // Calls finish(i, sums) for the tile's frames, a run at a time. plan(fetches, t) says what to
  // fetch during the run from frame t: what finishing it will touch, and a share of the next tile's
  // input.
  template <int Step, class F, class G>
  FASTCTC_INLINE void convolve(const Line* window, const Tile& tile, F plan, G finish) const {
    for (int first = 0; first < tile.frames; first += kRun) {
      const int end = min(first + kRun, tile.frames);
      Fetches fetches;
      plan(fetches, tile.start + first);
      const Line* w = Step > 0 ? weights : weights + p.taps - 1;
      convolve_run<Step>(w, p.taps, window + first, width, fetches, results);
      for (int i = first; i < end; ++i) finish(i, static_cast<const float*>(results[i - first]));
    }
  }
};

void forward_tile(const Task& task, const Rows& out, const Tile& tile) {
  const ConvParams& p = task.p;
  const Channels strip = task.strip;
  const int width = task.width;
  const float* bias = task.bias;
  task.stage_input(tile);
  const auto plan = [&](Fetches& fetches, int64_t t) {
    fetches.add(strip, p.gate, tile.b, t, kRun);
    fetches.add(strip, out, tile.b, t, kRun);
    fetches.add(strip, p.x, tile.b, t + kTile + p.taps - 1 - p.left, kRun);
  };
  task.convolve<1>(task.n, tile, plan, [&](int i, const float* sums) {
    const int64_t t = tile.start + i;
    const float* gate = p.gate.data ? strip.read(p.gate, tile.b, t, task.first_buffer) : nullptr;
    if (gate) gate = activate(p.activation, gate, width, task.first_buffer);
    strip.write(out, tile.b, t, task.second_buffer, [&](float* to) {
      task.with_dropout(tile, t, [=](auto drop) {
        for (int c = 0; c < width; c += kLanes) {
          const Floats y = load<Floats>(sums + c) + load<Floats>(bias + c);
          store(to + c, drop(c, gate ? y * load<Floats>(gate + c) : y));
        }
      });
    });
  });
}

// Fills the windows of dy and of gate_factor = d * act'(gate).
void stage_upstream(const Task& task, const Rows& upstream, const Tile& tile) {
  const ConvParams& p = task.p;
  const Channels strip = task.strip;
  const int width = task.width;
  if (p.gate.data) task.carry(task.gate_factor, tile, p.taps - 1);
  task.slide(task.dy, tile, p.taps - 1 - p.left, [&](int i, int64_t t) {
    strip.prefetch(upstream, tile.b, t + kAhead);
    if (p.gate.data) strip.prefetch(p.gate, tile.b, t + kAhead);
    float *dy = task.dy[i], *gate_factor = task.gate_factor[i];
    const float* from = strip.read(upstream, tile.b, t, dy);
    const float* gate = p.gate.data ? strip.read(p.gate, tile.b, t, task.first_buffer) : nullptr;
    if (gate) gate = activate(p.activation, gate, width, task.first_buffer, gate_factor);
    const bool sloped = p.activation != Activation::none;
    task.with_dropout(tile, t, [=](auto drop) {
      for (int c = 0; c < width; c += kLanes) {
        Floats d = drop(c, load<Floats>(from + c));
        if (gate) {
          store(gate_factor + c, sloped ? d * load<Floats>(gate_factor + c) : d);
          d *= load<Floats>(gate + c);
        }
        store(dy + c, d);
      }
    });
  });
}

// `sums` is the task's share of the bias's gradient, followed by the weight's.
void backward_tile(const Task& task, const ConvBackwardParams& p, const Rows& dn, Line* sums,
                   const Tile& tile) {
  const Channels strip = task.strip;
  const int width = task.width, right = p.conv.taps - 1 - p.conv.left;
  if (p.grad_gate.data || p.grad_weight.data) task.stage_input(tile);
  stage_upstream(task, p.upstream, tile);
  const Line* dy = task.dy + right;

  for (int c = 0; p.grad_bias.data && c < width; c += kLanes) {
    Floats sum{};
    for (int i = 0; i < tile.frames; ++i) sum += load<Floats>(dy[i] + c);
    store(sums[0] + c, load<Floats>(sums[0] + c) + sum);
  }
  if (p.grad_weight.data) {
    Fetches fetches;
    fetches.add(strip, p.conv.x, tile.b, tile.start + kTile + right, kTile);
    add_weight_gradient(dy, tile.frames, task.n, p.conv.taps, width, fetches, sums + 1);
  }
  // Each of the other two fetches its result, and one input of the next tile's dy.
  const auto plan = [&](const Rows& result, const Rows& input) {
    return [&](Fetches& fetches, int64_t t) {
      fetches.add(strip, result, tile.b, t, kRun);
      fetches.add(strip, input, tile.b, t + kTile + p.conv.left, kRun);
    };
  };
  if (p.grad_gate.data) {
    task.convolve<1>(task.n, tile, plan(p.grad_gate, p.conv.gate), [&](int i, const float* y) {
      const float *factor = task.gate_factor[right + i], *bias = task.bias;
      strip.write(p.grad_gate, tile.b, tile.start + i, task.first_buffer, [=](float* to) {
        for (int c = 0; c < width; c += kLanes) {
          store(to + c, (load<Floats>(y + c) + load<Floats>(bias + c)) * load<Floats>(factor + c));
        }
      });
    });
  }
  if (dn.data) {
    task.convolve<-1>(task.dy, tile, plan(dn, p.upstream), [&](int i, const float* from) {
      strip.write(dn, tile.b, tile.start + i, task.first_buffer, [=](float* to) {
        for (int c = 0; c < width; c += kLanes) store(to + c, load<Floats>(from + c));
      });
    });
  }
}

struct ForwardScratch {
  int64_t stride;
  char* workspaces;
  NormScratch norm;

  ForwardScratch(const ConvParams& p, int threads, Arena& arena)
      : stride(Workspace::bytes(p.taps, false)),
        workspaces(arena.take<char>(threads * stride)),
        norm(p.x, p.stats ? threads : 0, false, arena) {}
};

struct BackwardScratch {
  int64_t stride, lines;
  char* workspaces;
  Line* sums;  // (strips, groups, lines)
  Rows dn;     // null if nothing needs it
  bool through_norm;
  NormScratch norm;

  BackwardScratch(const ConvBackwardParams& p, const Plan& plan, int threads, Arena& arena)
      : stride(Workspace::bytes(p.conv.taps, true)),
        lines(1 + round_up(p.conv.taps, kRun)),
        workspaces(arena.take<char>(threads * stride)),
        sums(arena.take<Line>(plan.groups * plan.strips * lines)),
        dn(p.grad_x),
        through_norm(p.conv.norm_weight.data &&
                     (p.grad_x.data || p.grad_norm_weight.data || p.grad_norm_bias.data)),
        norm(p.conv.x, through_norm ? threads : 0, true, arena) {
    // On its way through the norm dn stays in float32, so that x's gradient is rounded only once.
    if (!through_norm || (dn.data && dn.dtype == Dtype::float32)) return;
    const Rows& x = p.conv.x;
    float* data = arena.take<float>(x.batch * x.time * x.width);
    dn = {data, Dtype::float32, x.batch, x.time, x.width, x.time * x.width, x.width, 1};
  }
};

Arena aligned_arena(void* scratch) {
  return {uintptr_t(round_up(reinterpret_cast<int64_t>(scratch), Arena::kAlignment))};
}

Arena workspace_of(char* workspaces, int64_t stride, int thread) {
  return {reinterpret_cast<uintptr_t>(workspaces + thread * stride)};
}

// For a result whose rows may have those of another between them.
void ask_for_span(const Rows& rows) {
  if (!rows.data) return;
  const int64_t span = (rows.batch - 1) * rows.stride_b + (rows.time - 1) * rows.stride_t;
  ask_for_huge_pages(Rows{rows.data, rows.dtype, 1, 1, span + rows.width, 0, 0, 1});
}

}  // namespace

int64_t conv_forward_scratch(const ConvForwardParams& p, int threads) {
  Arena arena{0};
  ForwardScratch(p.conv, threads_for(p.conv.x, threads), arena);
  return arena.used + Arena::kAlignment;
}

void conv_forward(const ConvForwardParams& params, void* memory, int threads) {
  const ConvParams& p = params.conv;
  for (int64_t b = 0; p.lengths && b < p.x.batch; ++b) params.lengths_copy[b] = p.lengths[b];
  if (p.x.width == 0) return;
  threads = threads_for(p.x, threads);
  Arena arena = aligned_arena(memory);
  const ForwardScratch scratch(p, threads, arena);
  const Plan plan(p.x, threads);
  ask_for_span(params.out);

  if (p.stats) norm_stats(p, scratch.norm, threads);
  parallel_for(plan.strips * plan.groups, threads, [&](int64_t i, int thread) {
    const Task task(p, i / plan.groups, false,
                    workspace_of(scratch.workspaces, scratch.stride, thread));
    task.for_each_tile(
        plan, i % plan.groups, [&](const Tile& tile) { forward_tile(task, params.out, tile); },
        [&](int64_t b, int64_t t) { task.strip.clear(params.out, b, t); });
  });
}

int64_t conv_backward_scratch(const ConvBackwardParams& p, int threads) {
  if (p.conv.x.width == 0) return 0;
  threads = threads_for(p.conv.x, threads);
  Arena arena{0};
  BackwardScratch(p, Plan(p.conv.x, threads), threads, arena);
  return arena.used + Arena::kAlignment;
}

void conv_backward(const ConvBackwardParams& p, void* memory, int threads) {
  const Rows& x = p.conv.x;
  if (x.width == 0) return;
  threads = threads_for(x, threads);
  const Plan plan(x, threads);
  Arena arena = aligned_arena(memory);
  const BackwardScratch scratch(p, plan, threads, arena);
  ask_for_span(p.grad_x), ask_for_span(p.grad_gate), ask_for_span(scratch.dn);

  parallel_for(plan.strips * plan.groups, threads, [&](int64_t i, int thread) {
    const Task task(p.conv, i / plan.groups, true,
                    workspace_of(scratch.workspaces, scratch.stride, thread));
    Line* sums = scratch.sums + i * scratch.lines;
    __builtin_memset(sums, 0, scratch.lines * sizeof(Line));
    task.for_each_tile(
        plan, i % plan.groups,
        [&](const Tile& tile) { backward_tile(task, p, scratch.dn, sums, tile); },
        [&](int64_t b, int64_t t) {
          if (p.grad_x.data) task.strip.clear(p.grad_x, b, t);
          if (p.grad_gate.data) task.strip.clear(p.grad_gate, b, t);
        });
  });
  if (scratch.through_norm) norm_backward(p, scratch.dn, scratch.norm, threads);
  if (!p.grad_weight.data && !p.grad_bias.data) return;

  parallel_for(plan.strips, threads, [&](int64_t i, int) {
    const Channels strip{i * kStrip, min<int64_t>(kStrip, x.width - i * kStrip)};
    const Line* sums = scratch.sums + i * plan.groups * scratch.lines;
    for (int line = 0; line <= p.conv.taps; ++line) {
      Line total;
      for (int c = 0; c < strip.count; c += kLanes) {
        Floats sum{};
        for (int64_t group = 0; group < plan.groups; ++group) {
          sum += load<Floats>(sums[group * scratch.lines + line] + c);
        }
        store(total + c, sum);
      }
      if (line == 0) strip.write(p.grad_bias, total);
      if (line > 0) strip.write(p.grad_weight, total, p.conv.taps, line - 1);
    }
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
