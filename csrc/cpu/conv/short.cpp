// The convolution for K of 2 to 4, without a norm. launchers.cpp has the derivation.
//
// So few taps cost less than staging a window would. A block of four frames is read where it lies,
// through a pointer to each frame, and its sums and their SiLU stay in registers. A frame that does
// not count is a pointer to zeros. Only gates and other dtypes take a pass of their own.
#include "cpu/conv/task.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int kBlock = kTogether;               // frames
constexpr int kSpan = kBlock + kShortTaps - 1;  // that a block reads
constexpr int kRing = 8;                        // lines, for the frames that must be staged
constexpr int kSumLines = 1 + kShortTaps;
constexpr int kFlush = 64;  // blocks that are summed apart, to keep the rounding errors small
static_assert(kSpan <= kRing && kRing <= kTile && 2 * kSumLines <= kTile && 2 * kBlock <= kRun);

// The frames that a block reads, of which all but kBlock are those of the block before.
struct Span {
  const float* at[kSpan];

  // Moves on by `count` frames. frame(j) gives the one that is then at j.
  template <class F>
  FASTCTC_INLINE void advance(int halo, int before, int count, F frame) {
    for (int j = 0; j < halo; ++j) at[j] = at[j + before];
    for (int j = halo; j < halo + count; ++j) at[j] = frame(j);
  }
};

// Frames of a tensor to fetch during a block, for a later one.
struct Ahead {
  const char* first = nullptr;
  int64_t step = 0;
  int size = 0;  // of an element; 0 if there is nothing to fetch

  Ahead() = default;
  FASTCTC_INLINE Ahead(Channels strip, const Rows& rows, int64_t b, int64_t t) {
    if (!rows.data || rows.stride_v != 1 || t < 0 || t + kBlock > rows.time) return;
    size = rows.dtype == Dtype::float32 ? 4 : 2;
    first = strip.address(rows, b, t), step = rows.stride_t * size;
  }

  FASTCTC_INLINE void fetch(int c) const {
    if (!size) return;
    each<kBlock>([&](int i) { __builtin_prefetch(first + i * step + c * size, 0, 2); });
  }
};

struct Block {
  const Line* weights;
  int step;  // from one tap to the next
  const float* bias;
  Span source;
  float* y[kBlock];  // or output_act(y); in backward, null unless it is wanted
  // Backward's own.
  const float* d[kBlock];
  float* dy[kBlock];  // written only with SiLU, as it is otherwise d
  Line* sums;
  Ahead ahead[3];

  // Frames that are a power of two apart share their cache sets. So this fetches the channels that
  // are half a strip away, which do not push out those in use.
  FASTCTC_INLINE void fetch(int c, int width) const {
    const int across = c + (width / 32 * 16);
    if (c % 16 == 0)
      each<3>([&](int i) { ahead[i].fetch(across < width ? across : across - width); });
  }

  template <int Taps, int Count>
  FASTCTC_INLINE void correlate(int c, Floats (&y)[Count]) const {
    each<Count>([&](int i) { y[i] = load<Floats>(bias + c); });
    each<Taps>([&](int k) {
      const Floats w = load<Floats>(weights[k * step] + c);
      each<Count>([&](int i) { y[i] += w * load<Floats>(source.at[i + k] + c); });
    });
  }
};

template <int Taps, bool Silu>
void convolve_block(const Block& given, int width) {
  const Block block = given;  // which the stores then cannot change
  for (int c = 0; c < width; c += kLanes) {
    block.fetch(c, width);
    Floats y[kBlock], share[kBlock];
    block.correlate<Taps>(c, y);
    if constexpr (Silu) {
      each<kBlock>([&](int i) { share[i] = y[i]; });
      sigmoid(share);
      each<kBlock>([&](int i) { y[i] *= share[i]; });
    }
    each<kBlock>([&](int i) { store(block.y[i] + c, y[i]); });
  }
}

// Finds dy for Count frames, and adds their shares of the parameters' gradients.
template <int Taps, bool Silu, int Count>
void derive_block(const Block& given, int width) {
  const Block block = given;
  for (int c = 0; c < width; c += kLanes) {
    block.fetch(c, width);
    Floats y[Count] = {}, dy[Count];
    if (Silu || block.y[0]) block.correlate<Taps>(c, y);
    if constexpr (Silu) {
      each<Count>([&](int i) { dy[i] = y[i]; });
      sigmoid(dy);
      each<Count>([&](int i) { y[i] *= dy[i], dy[i] = silu_slope(y[i], dy[i]); });
      each<Count>([&](int i) { dy[i] *= load<Floats>(block.d[i] + c); });
      each<Count>([&](int i) { store(block.dy[i] + c, dy[i]); });
    } else {
      each<Count>([&](int i) { dy[i] = load<Floats>(block.d[i] + c); });
    }
    if (block.y[0]) each<Count>([&](int i) { store(block.y[i] + c, y[i]); });
    each<1 + Taps>([&](int line) {
      Floats sum = load<Floats>(block.sums[line] + c);
      each<Count>([&](int i) {
        sum += line ? dy[i] * load<Floats>(block.source.at[i + line - 1] + c) : dy[i];
      });
      store(block.sums[line] + c, sum);
    });
  }
}

struct Loops {
  using Loop = void (*)(const Block&, int);
  Loop convolve, derive_one, derive;
};

template <int Taps, bool Silu>
constexpr Loops kLoops{convolve_block<Taps, Silu>, derive_block<Taps, Silu, 1>,
                       derive_block<Taps, Silu, kBlock>};

template <bool Silu>
const Loops& loops_for(int taps) {
  return taps == 2 ? kLoops<2, Silu> : taps == 3 ? kLoops<3, Silu> : kLoops<4, Silu>;
}

const Loops& loops_for(const ConvParams& p) {
  return p.output_activation == Activation::silu ? loops_for<true>(p.taps)
                                                 : loops_for<false>(p.taps);
}

FASTCTC_INLINE float* ring_line(Line* ring, int64_t t) { return ring[t & (kRing - 1)]; }

// A piece's backward pass. dy runs from `right` frames before the piece to `left` frames after it,
// and dn follows `left` frames behind.
struct Backward {
  const Task& task;
  const ConvBackwardParams& q;
  const Rows& dn;
  const Piece& piece;

  const ConvParams& p = task.p;
  const Channels strip = task.strip;
  const int64_t b = piece.b;
  const int halo = p.taps - 1, right = halo - p.left;
  const bool silu = p.output_activation == Activation::silu;
  const bool needs_n = silu || q.grad_gate.data || q.grad_weight.data;
  Line *const sums = task.gate_factor, *const unwanted_sums = sums + kSumLines;
  Block deriving{task.weights, 1, task.bias, {}, {}, {}, {}, nullptr, {}};
  Block spreading{task.weights + halo, -1, task.zeros, {}, {}, {}, {}, nullptr, {}};

  const float* input(int64_t t) const {
    return needs_n ? task.input(piece, t, ring_line(task.n, t)) : task.zeros;
  }

  // Gives `spreading` the dy of `count` frames from t on, which are all the piece's own or none.
  void derive(int64_t t, int count) {
    const bool own = piece.owns(t), gated = own && q.grad_gate.data;
    const float* upstream[kBlock];
    for (int i = 0; i < count; ++i) {
      float* line = deriving.dy[i] = ring_line(task.dy, t + i);
      const float* d = upstream[i] =
          task.read(task.upstream, b, t + i, gated ? task.results[kBlock + i] : line);
      if (p.gate.data || piece.factor != 1) {
        const float* gate =
            p.gate.data ? task.read(task.gate, b, t + i, task.first_buffer) : nullptr;
        task.multiply(piece.factor, d, gate, line);
        d = line;
      }
      deriving.d[i] = d, deriving.y[i] = gated ? task.results[i] : nullptr;
      spreading.source.at[halo + i] = silu ? line : d;
    }
    deriving.sums = own ? sums : unwanted_sums;
    deriving.ahead[0] = {strip, p.x, b, t + right + kBlock};
    deriving.ahead[1] = {strip, q.upstream, b, t + kBlock};
    deriving.ahead[2] = {strip, dn, b, t - p.left};
    (count == 1 ? loops_for(p).derive_one : loops_for(p).derive)(deriving, task.width);
    for (int i = 0; gated && i < count; ++i) {
      strip.write(q.grad_gate, b, t + i, task.results[i], [&](float* to) {
        task.multiply(piece.factor, upstream[i], task.results[i], to);
      });
    }
  }

  // Writes what follows from the dn of `count` frames from t on, if they are this piece's.
  void spread(int64_t t, int count) {
    const bool stated = q.grad_initial_state.data && piece.first == 0;
    const auto wanted = [&](int i) {
      return i < count && piece.owns(t + i) && piece.has_input(t + i) &&
             (dn.data || q.grad_input_gate.data);
    };
    const auto early = [&](int i) { return i < count && stated && t + i < 0 && t + i >= -p.left; };
    bool any = false;
    for (int i = 0; i < kBlock; ++i) {
      float* line = task.results[i];
      any |= wanted(i) || early(i);
      if (i >= count) spreading.source.at[halo + i] = task.zeros;
      if (early(i)) line = strip.target(q.grad_initial_state, b, t + i + p.left, line);
      if (wanted(i) && !p.input_gate.data) line = strip.target(dn, b, t + i, line);
      spreading.y[i] = line;
    }
    if (!any) return;
    spreading.ahead[0] = {strip, p.gate, b, t + p.left + kBlock};
    spreading.ahead[1] = {strip, p.input_gate, b, t + halo + kBlock};
    loops_for<false>(p.taps).convolve(spreading, task.width);
    for (int i = 0; i < count; ++i) {
      float* line = spreading.y[i];
      if (early(i)) strip.commit(q.grad_initial_state, b, t + i + p.left, line);
      if (!wanted(i)) continue;
      if (p.input_gate.data)
        task.through_input_gate(q, b, t + i, line, nullptr, line);
      else
        strip.commit(dn, b, t + i, line);
    }
  }

  void restart_sums() const {
    for (int line = 0; line <= p.taps; ++line) strip.read(Parameter{}, sums[line]);
  }

  void flush_sums(Line* totals) const {
    for (int line = 0; line <= p.taps; ++line) task.add(totals[line], sums[line], totals[line]);
  }

  void run(Line* totals) {
    int64_t t = piece.first - right;
    for (int j = 0; j < halo; ++j) {
      deriving.source.at[j] = input(t - p.left + j), spreading.source.at[j] = task.zeros;
    }
    restart_sums();
    for (int before = 0, blocks = 0; t < piece.end + p.left; t += before) {
      const bool counts = piece.has_result(t);
      const int count = piece.owns(t) && t + kBlock <= piece.end ? kBlock
                        : t >= piece.result_stop                 ? piece.end + p.left - t
                                                                 : 1;
      deriving.source.advance(halo, before, count, [&](int j) { return input(t - p.left + j); });
      spreading.source.advance(halo, before, count, [&](int) { return task.zeros; });
      if (counts) derive(t, count);
      spread(t - p.left, count);
      before = count;
      if (++blocks % kFlush == 0) flush_sums(totals), restart_sums();
    }
    flush_sums(totals);
  }
};

}  // namespace

void short_forward(const Task& task, const Rows& out, const Piece& piece) {
  const ConvParams& p = task.p;
  const Channels strip = task.strip;
  const int64_t b = piece.b;
  const int halo = p.taps - 1, right = halo - p.left;
  const bool scaled = p.gate.data || piece.factor != 1;
  const auto input = [&](int64_t t) { return task.input(piece, t, ring_line(task.n, t)); };
  Block block{task.weights, 1, task.bias, {}, {}, {}, {}, nullptr, {}};
  for (int j = 0; j < halo; ++j) block.source.at[kBlock + j] = input(piece.first - p.left + j);

  for (int64_t t = piece.first; t < piece.end; t += kBlock) {
    const int count = min<int64_t>(kBlock, piece.end - t);
    block.source.advance(halo, kBlock, kBlock, [&](int j) { return input(t - p.left + j); });
    for (int i = 0; i < kBlock; ++i) {
      block.y[i] = i < count ? strip.target(out, b, t + i, task.results[i]) : task.results[i];
    }
    block.ahead[0] = {strip, p.x, b, t + right + kBlock};
    block.ahead[1] = {strip, out, b, t + kBlock};
    block.ahead[2] = p.gate.data ? Ahead{strip, p.gate, b, t}
                                 : Ahead{strip, p.input_gate, b, t + right + kBlock};
    loops_for(p).convolve(block, task.width);
    for (int i = 0; i < count; ++i) {
      if (scaled) {
        const float* gate =
            p.gate.data ? task.read(task.gate, b, t + i, task.first_buffer) : nullptr;
        task.multiply(piece.factor, block.y[i], gate, block.y[i]);
      }
      strip.commit(out, b, t + i, block.y[i]);
    }
  }
}

void short_backward(const Task& task, const ConvBackwardParams& q, const Rows& dn, Line* sums,
                    const Piece& piece) {
  Backward{task, q, dn, piece}.run(sums);
}

}  // namespace fastctc::cpu::FASTCTC_ISA
