// The convolution of a few channels, without a norm or an input gate. launchers.cpp has the
// derivation.
//
// A frame would fill only a part of a vector, and cost more to find than to compute. So a segment's
// frames are laid end to end, where the next tap is C elements on. The weights then repeat every C
// elements, so vectors that are kLanes frames apart have the same ones and share their loads.
#include "cpu/conv/task.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

// Frames from `begin` to `end`.
struct Frames {
  int64_t begin, end;

  int64_t count() const { return end - begin; }
  Frames widened(int before, int after) const { return {begin - before, end + after}; }
  Frames within(int64_t low, int64_t high) const {
    const int64_t first = min(max(begin, low), end);
    return {first, max(first, min(end, high))};
  }
};

bool is_dense(const Rows& rows) { return rows.stride_v == 1 && rows.stride_t == rows.width; }

// The frames of one channel, as a row.
template <class Format>
FASTCTC_INLINE Row<Format> along_time(const Rows& rows, int64_t b, Frames frames, int64_t c) {
  Row<Format> row(rows, b, frames.begin);
  row.data += c * rows.stride_v;
  row.stride = rows.stride_t;
  row.width = frames.count();
  return row;
}

template <class To, class From>
FASTCTC_INLINE void copy_row(const Row<To> to, const Row<From> from) {
  int64_t i = 0;
  for (; i + kLanes <= from.width; i += kLanes) to.write(i, from.read(i));
  if (i < from.width) write_some(to, i, from.width - i, from.read_some(i));
}

// Calls copy(theirs, flat) on rows that together are these frames of a sample.
template <class F>
FASTCTC_INLINE void for_each_run(const Rows& rows, int64_t b, Frames frames, float* flat, F copy) {
  if (frames.count() == 0) return;
  const int64_t width = rows.width, size = frames.count() * width;
  const Rows laid_out{flat, Dtype::float32, 1, frames.count(), width, size, width, 1};
  with_format(rows.dtype, [&](auto format) {
    using Format = decltype(format);
    if (is_dense(rows)) {
      return copy(Row<Format>(Row<Format>(rows, b, frames.begin).data, size),
                  Row<Float32>(flat, size));
    }
    for (int64_t c = 0; c < width; ++c) {
      copy(along_time<Format>(rows, b, frames, c),
           along_time<Float32>(laid_out, 0, {0, frames.count()}, c));
    }
  });
}

void write_frames(const Rows& rows, int64_t b, Frames frames, float* flat) {
  for_each_run(rows, b, frames, flat, [](auto theirs, auto ours) { copy_row(theirs, ours); });
}

// Zeros the frames outside `kept`, and as many after the last as a run may read.
void clear_around(Frames frames, Frames kept, int64_t width, float* flat) {
  __builtin_memset(flat, 0, (kept.begin - frames.begin) * width * sizeof(float));
  const int64_t after = frames.end + kNarrowRun - kept.end;
  __builtin_memset(flat + (kept.end - frames.begin) * width, 0, after * width * sizeof(float));
}

// Reads those of the frames that are `kept`. The others are zero.
void read_frames(const Rows& rows, int64_t b, Frames frames, Frames kept, float* flat) {
  clear_around(frames, kept, rows.width, flat);
  float* to = flat + (kept.begin - frames.begin) * rows.width;
  for_each_run(rows, b, kept, to, [](auto theirs, auto ours) { copy_row(ours, theirs); });
}

// Calls visit(at, channel) for the first vector of each run of kRun, which are `kLanes * width`
// elements apart. `channel` is that of their first lanes.
template <class F>
FASTCTC_INLINE void for_each_column(int64_t frames, int width, F visit) {
  for (int64_t first = 0; first < frames * width; first += kNarrowRun * width) {
    for (int column = 0, channel = 0; column < width; ++column) {
      visit(first + column * kLanes, channel);
      for (channel += kLanes; channel >= width;) channel -= width;
    }
  }
}

// y = bias + the sum over k of weights[k * step] * x[k frames on], in whole runs. It adds in the
// order that a short sample's kernel does, so that a clip's bits do not depend on its padding.
void correlate(const Task& task, const float* x, const Line* weights, int step, const float* bias,
               int64_t frames, float* y) {
  const int width = task.width, taps = task.p.taps, apart = kLanes * width;
  const float* first = is_short(task.p) ? bias : task.zeros;
  const float* last = is_short(task.p) ? task.zeros : bias;
  for_each_column(frames, width, [&](int64_t at, int channel) {
    Floats sums[kRun];
    each<kRun>([&](int i) { sums[i] = load<Floats>(first + channel); });
    for (int k = 0; k < taps; ++k) {
      const Floats w = load<Floats>(weights[k * step] + channel);
      const float* from = x + at + k * width;
      each<kRun>([&](int i) { sums[i] += w * load<Floats>(from + i * apart); });
    }
    each<kRun>([&](int i) { store(y + at + i * apart, sums[i] + load<Floats>(last + channel)); });
  });
}

// Adds the frames' shares to the bias's line of `sums`, and to each tap's. What follows the frames
// is left out by a mask, since zero times a NaN there would reach the wrong taps.
template <bool kMasked>
void add_shares(const Task& task, const float* dy, const float* n, int64_t frames, Line* sums) {
  const int width = task.width, taps = task.p.taps, apart = kLanes * width;
  for_each_column(frames, width, [&](int64_t at, int channel) {
    const auto add = [&](float* line, auto term) __attribute__((always_inline)) {
      Floats parts[2] = {};
      each<kRun>([&](int i) {
        const Ints counts = lane_index() < int(frames * width - at - i * apart);
        parts[i % 2] += kMasked ? (counts ? term(i) : Floats{}) : term(i);
      });
      store(line + channel, load<Floats>(line + channel) + (parts[0] + parts[1]));
    };
    Floats d[kRun];
    each<kRun>([&](int i) { d[i] = load<Floats>(dy + at + i * apart); });
    add(sums[0], [&](int i) { return d[i]; });
    for (int k = 0; k < taps; ++k) {
      const float* from = n + at + k * width;
      add(sums[1 + k], [&](int i) { return d[i] * load<Floats>(from + i * apart); });
    }
  });
}

// So that a vector of weights can start at any channel.
void repeat_parameters(const Task& task) {
  const auto repeat = [width = task.width](float* line) {
    for (int c = width; c < width + kLanes; ++c) line[c] = line[c - width];
  };
  for (int k = 0; k < task.p.taps; ++k) repeat(task.weights[k]);
  repeat(task.bias);
  for (int c = 0; c < task.width + kLanes; ++c) task.zeros[c] = 0;
}

template <class F>
void for_each_segment(const Piece& piece, F visit) {
  for (int64_t t = piece.first; t < piece.end; t += kNarrowSegment) {
    visit(Frames{t, min(t + kNarrowSegment, piece.end)});
  }
}

// One segment's backward pass.
struct Backward {
  const Task& task;
  const ConvBackwardParams& q;
  const Piece& piece;
  const Frames own;

  const ConvParams& p = task.p;
  const int width = task.width, right = p.taps - 1 - p.left;
  const bool silu = p.output_activation == Activation::silu;
  const Frames reached = own.widened(right, p.left);  // by the gradient of its n
  const Frames counting = reached.within(piece.begin, piece.result_stop);
  const int64_t size = round_up(reached.count() * width, kLanes);
  float *const n = task.flat[0], *const dy = task.flat[1];
  float *const y = task.flat[2], *const spare = task.flat[3];

  // Finds dy, and on the way the gate's gradient.
  void derive() const {
    const Frames read = reached.widened(p.left, right);
    read_frames(p.x, piece.b, read, read.within(piece.begin, piece.stop), n);
    read_frames(q.upstream, piece.b, reached, counting, dy);
    if (piece.factor != 1) multiply(piece.factor, dy, nullptr, size, dy);
    if (silu || q.grad_gate.data)
      correlate(task, n, task.weights, 1, task.bias, reached.count(), y);
    if (silu) activate(Activation::silu, y, size, y, spare);
    if (q.grad_gate.data) {
      multiply(1, dy, y, size, y);
      write_frames(q.grad_gate, piece.b, own, y + right * width);
    }
    if (p.gate.data) {
      read_frames(p.gate, piece.b, reached, counting, y);
      multiply(1, dy, y, size, dy);
    }
    if (silu) multiply(1, dy, spare, size, dy);
    clear_around(reached, counting, width, dy);
  }

  void add_to(Line* totals) const {
    Line* sums = task.dy;
    for (int line = 0; line <= p.taps; ++line) {
      for (int c = 0; c < width + kLanes; c += kLanes) store(sums[line] + c, Floats{});
    }
    const int64_t whole = own.count() / kNarrowRun * kNarrowRun;
    const int64_t first = right * width, rest = first + whole * width;
    add_shares<false>(task, dy + first, n + first, whole, sums);
    add_shares<true>(task, dy + rest, n + rest, own.count() - whole, sums);
    for (int line = 0; line <= p.taps; ++line) {
      for (int c = width + kLanes - 1; c >= width; --c) sums[line][c - width] += sums[line][c];
      for (int c = 0; c < width; ++c) totals[line][c] += sums[line][c];
    }
  }

  void spread(const Rows& dn) const {
    correlate(task, dy, task.weights + p.taps - 1, -1, task.zeros, own.count(), y);
    write_frames(dn, piece.b, own, y);
  }
};

}  // namespace

void narrow_forward(const Task& task, const Rows& out, const Piece& piece) {
  const ConvParams& p = task.p;
  float *const n = task.flat[0], *const y = task.flat[1];
  repeat_parameters(task);
  for_each_segment(piece, [&](Frames own) {
    const Frames read = own.widened(p.left, p.taps - 1 - p.left);
    const int64_t size = round_up(own.count() * task.width, kLanes);
    read_frames(p.x, piece.b, read, read.within(piece.begin, piece.stop), n);
    correlate(task, n, task.weights, 1, task.bias, own.count(), y);
    activate(p.output_activation, y, size, y);
    if (p.gate.data) read_frames(p.gate, piece.b, own, own, n);
    if (p.gate.data || piece.factor != 1) {
      multiply(piece.factor, y, p.gate.data ? n : nullptr, size, y);
    }
    write_frames(out, piece.b, own, y);
  });
}

void narrow_backward(const Task& task, const ConvBackwardParams& q, const Rows& dn, Line* sums,
                     const Piece& piece) {
  repeat_parameters(task);
  for_each_segment(piece, [&](Frames own) {
    const Backward segment{task, q, piece, own};
    segment.derive();
    if (q.grad_weight.data || q.grad_bias.data) segment.add_to(sums);
    if (dn.data) segment.spread(dn);
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
