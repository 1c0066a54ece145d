// A task of the convolution: a strip of channels, over a range of the batch's frames. This is what
// the ways through those frames share, which are in tiles.cpp, short.cpp and narrow.cpp.
#pragma once

#include "cpu/conv/arithmetic.h"
#include "cpu/conv/source.h"

namespace fastctc::cpu::FASTCTC_ISA {

constexpr int kTile = 32;      // frames
constexpr int kRun = 8;        // sums in registers
constexpr int kShortTaps = 4;  // the most that short.cpp takes
constexpr int64_t kTasksPerThread = 8;
static_assert(kTile % kRun == 0);

// What narrow.cpp takes, and in how many frames at a time.
constexpr int kNarrowChannels = 48;
constexpr int64_t kNarrowRun = kRun * kLanes, kNarrowSegment = 512;
static_assert(kNarrowSegment % kNarrowRun == 0);

FASTCTC_INLINE bool is_narrow(const ConvParams& p) {
  const bool is_plain = !p.norm_weight.data && !p.input_gate.data && !p.initial_state.data;
  return is_plain && !p.seq_idx && p.x.width <= kNarrowChannels && p.x.time >= kNarrowRun;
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

// A task's frames of one sample, or of one document in a packed row.
struct Piece {
  int64_t b, first, end;
  // n counts from `begin` to `stop`, and the result from `begin` to `result_stop`. A document's
  // bounds are exact only as far as they can matter to the piece.
  int64_t begin, stop, result_stop;
  float factor;  // as in Sample

  FASTCTC_INLINE bool owns(int64_t t) const { return t >= first && t < end; }
  FASTCTC_INLINE bool has_input(int64_t t) const { return t >= begin && t < stop; }
  FASTCTC_INLINE bool has_result(int64_t t) const { return t >= begin && t < result_stop; }
};

// One thread's memory. A window has room for the lines that a last, partial run reads.
struct Workspace {
  mutable Source x, gate, input_gate, upstream;
  Line *weights, *n, *dy, *gate_factor, *results;
  float *bias, *norm_weight, *norm_bias, *keys, *zeros, *first_buffer, *second_buffer,
      *third_buffer;
  float* flat[4] = {};  // for narrow.cpp: a segment with two halos, and the rest of a run

  // `d` is the upstream gradient, or null in forward.
  FASTCTC_INLINE Workspace(const ConvParams& p, const Rows* d, Arena& arena)
      : x(&p.x, arena), gate(&p.gate, arena), input_gate(&p.input_gate, arena), upstream(d, arena) {
    const bool backward = d;
    const int window = kTile + p.taps - 1 + kRun;
    weights = arena.take<Line>(p.taps);
    n = arena.take<Line>(window + (backward && !p.norm_weight.data ? p.taps - 1 : 0));
    dy = backward ? arena.take<Line>(window) : nullptr;
    gate_factor = backward ? arena.take<Line>(window) : nullptr;
    results = arena.take<Line>(kRun);
    Line* lines = arena.take<Line>(8);
    bias = lines[0], norm_weight = lines[1], norm_bias = lines[2], keys = lines[3],
    zeros = lines[4];
    first_buffer = lines[5], second_buffer = lines[6], third_buffer = lines[7];
    for (int i = 0; is_narrow(p) && i < (backward ? 4 : 2); ++i) {
      flat[i] = arena.take<float>((kNarrowSegment + 2 * p.taps + kNarrowRun) * p.x.width + kLanes);
    }
  }

  static int64_t bytes(const ConvParams& p, const Rows* d) {
    Arena arena{0};
    Workspace(p, d, arena);
    return arena.used;
  }
};

// Whether the residual is added on its own. Otherwise it is 1 more in a tap.
FASTCTC_INLINE bool adds_x(const ConvParams& p) { return p.residual && p.input_gate.data; }

FASTCTC_INLINE bool is_short(const ConvParams& p) {
  return p.taps > 1 && p.taps <= kShortTaps && !p.norm_weight.data && !adds_x(p);
}

// to = factor * a, times b unless that is null.
FASTCTC_INLINE void multiply(float factor, const float* a, const float* b, int64_t count,
                             float* to) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats scaled = factor * load<Floats>(a + i);
    store(to + i, b ? scaled * load<Floats>(b + i) : scaled);
  }
}

struct Task : Workspace {
  const ConvParams& p;
  const Channels strip;
  const int width;

  Task(const ConvParams& p, int64_t strip_index, const Rows* d, Arena arena)
      : Workspace(p, d, arena),
        p(p),
        strip{strip_index * kStrip, min<int64_t>(kStrip, p.x.width - strip_index * kStrip)},
        width(strip.count) {
    for (int k = 0; k < p.taps; ++k) strip.read(p.weight, weights[k], p.taps, k);
    for (int c = 0; p.residual && !adds_x(p) && c < width; ++c) weights[p.left][c] += 1;
    strip.read(p.bias, bias);
    strip.read(p.norm_weight, norm_weight);
    strip.read(p.norm_bias, norm_bias);
    strip.read(Parameter{}, zeros);
  }

  // Calls visit(piece) for the frames that have a result, and clear(b, t) for the others.
  template <class F, class G>
  void for_each_piece(const Plan& plan, int64_t group, F visit, G clear) const {
    const int64_t last = plan.tiles * (group + 1) / plan.groups;
    for (int64_t i = plan.tiles * group / plan.groups; i < last;) {
      const int64_t b = i / plan.tiles_per_sample, origin = b * plan.tiles_per_sample;
      int64_t t = (i - origin) * kTile;
      i = min(last, origin + plan.tiles_per_sample);
      for (const int64_t end = min((i - origin) * kTile, p.x.time); t < end;) {
        const Piece piece = piece_from(b, t, end);
        if (piece.end > t)
          visit(piece), t = piece.end;
        else
          clear(b, t++);
      }
    }
  }

  FASTCTC_INLINE const float* read(Source& from, int64_t b, int64_t t, float* buffer) const {
    return from.read(strip, b, t, buffer);
  }

  // Whether the input gate's arithmetic fetches later frames of its tensors, which hides the wait.
  FASTCTC_INLINE bool gate_fetches() const { return p.input_gate.data && strip.direct(p.x); }

  // Frame t of n, for any t, without a norm. It is in `buffer` unless it is somewhere already.
  FASTCTC_INLINE const float* input(const Piece& piece, int64_t t, float* buffer) const {
    if (!piece.has_input(t)) {
      const bool early = p.initial_state.data && t < 0 && t >= -p.left;
      return early ? strip.read(p.initial_state, piece.b, t + p.left, buffer) : zeros;
    }
    const float* value = read(x, piece.b, t, buffer);
    if (!p.input_gate.data) return value;
    const float* factor = read(input_gate, piece.b, t, first_buffer);
    gate_line(p.input_activation,
              {value, factor, {later(p.x, piece.b, t), later(p.input_gate, piece.b, t)}, buffer},
              width);
    return buffer;
  }

  // Writes frame t's gradients of x and its gate, and leaves n in `n`. `dy` is for the residual.
  void through_input_gate(const ConvBackwardParams& q, int64_t b, int64_t t, const float* dn,
                          const float* dy, float* n) const {
    const float* value = read(x, b, t, first_buffer);
    const float* factor = read(input_gate, b, t, second_buffer);
    float* grad_x = strip.target(q.grad_x, b, t, first_buffer);
    float* grad_gate = strip.target(q.grad_input_gate, b, t, second_buffer);
    gate_line(p.input_activation,
              {value,
               factor,
               {later(p.x, b, t), later(p.input_gate, b, t), later(q.grad_x, b, t),
                later(q.grad_input_gate, b, t)},
               n,
               dn,
               grad_x,
               grad_gate},
              width);
    if (p.residual) add(grad_x, dy, grad_x);
    strip.commit(q.grad_x, b, t, first_buffer);
    strip.commit(q.grad_input_gate, b, t, second_buffer);
  }

  FASTCTC_INLINE void add(const float* a, const float* b, float* to) const {
    for (int c = 0, count = width; c < count; c += kLanes) {
      store(to + c, load<Floats>(a + c) + load<Floats>(b + c));
    }
  }

  // For one frame of the strip.
  FASTCTC_INLINE void multiply(float factor, const float* a, const float* b, float* to) const {
    FASTCTC_ISA::multiply(factor, a, b, width, to);
  }

 private:
  // A frame soon after t to fetch, or a line that is in the cache anyway.
  FASTCTC_INLINE const float* later(const Rows& rows, int64_t b, int64_t t) const {
    return strip.target(rows, b, min(t + 2, rows.time - 1), zeros);
  }

  // It ends no later than t if that frame has no result.
  Piece piece_from(int64_t b, int64_t t, int64_t end) const {
    if (!p.seq_idx) {
      const Sample sample(p, b);
      const int64_t result_stop = p.full_output ? p.x.time : sample.frames;
      return {b, t, min(end, result_stop), 0, sample.frames, result_stop, sample.factor};
    }
    const int64_t* index = p.seq_idx + b * p.x.time;
    if (index[t] < 0) return {};
    const int64_t lowest = max<int64_t>(t - p.taps, 0), highest = min(end + p.taps, p.x.time);
    int64_t begin = t, stop = t;
    while (begin > lowest && index[begin - 1] == index[t]) --begin;
    while (stop < highest && index[stop] == index[t]) ++stop;
    return {b, t, min(end, stop), begin, stop, stop, 1.0f};
  }
};

// A way through a piece. `sums` is the task's share of the bias's gradient, followed by the
// weight's. Without an input gate, `dn` gets the gradient of n.
void tiles_forward(const Task&, const Rows& out, const Piece&);
void tiles_backward(const Task&, const ConvBackwardParams&, const Rows& dn, Line* sums,
                    const Piece&);
bool tiles_reverse_taps(const ConvBackwardParams&);  // in `sums`

void narrow_forward(const Task&, const Rows& out, const Piece&);
void narrow_backward(const Task&, const ConvBackwardParams&, const Rows& dn, Line* sums,
                     const Piece&);

void short_forward(const Task&, const Rows& out, const Piece&);
void short_backward(const Task&, const ConvBackwardParams&, const Rows& dn, Line* sums,
                    const Piece&);

}  // namespace fastctc::cpu::FASTCTC_ISA
