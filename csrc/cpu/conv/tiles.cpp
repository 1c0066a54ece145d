// The convolution for any K, a tile of frames at a time. launchers.cpp has the derivation.
//
// n and dy are staged once, as float32, in windows that stay in cache, and their last frames are
// carried to the next tile. So each tensor crosses the memory bus once, besides the norm's passes.
#include "cpu/conv/correlate.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int kAhead = 1;  // frames between a prefetch and its use

// Backward has three orders, by what needs n.
enum class Order {
  usual,    // n is staged with the halo that y and dw need
  y_first,  // dy needs y, in its halo too, so n has twice the halo
  n_last,   // only dw needs n, which the input gate's gradient leaves behind, without a halo
};

Order order_of(const ConvBackwardParams& q) {
  const ConvParams& p = q.conv;
  if (p.output_activation != Activation::none) return Order::y_first;
  if (!p.input_gate.data) return Order::usual;
  return q.grad_gate.data ? Order::y_first : p.initial_state.data ? Order::usual : Order::n_last;
}

struct Tile {
  const Task& task;
  const Piece& piece;
  const int64_t start;

  const ConvParams& p = task.p;
  const Channels strip = task.strip;
  const int64_t b = piece.b;
  const int halo = p.taps - 1, right = halo - p.left;
  const int frames = min<int64_t>(kTile, piece.end - start);
  const bool follows = start > piece.first;  // the tile that the windows hold

  // Moves the last lines of a window to its start. Returns the first line that is left to stage.
  int carry(Line* window, int lines) const {
    if (follows) __builtin_memmove(window, window + kTile, lines * sizeof(Line));
    return follows ? lines : 0;
  }

  // Calls f with the function that applies a frame's dropout to the vector at channel c.
  template <class F>
  FASTCTC_INLINE void with_dropout(int64_t t, F f) const {
    const Floats kept = splat(piece.factor * p.kept_scale), dropped = kept * 0;
    if (!p.seed) return f([kept](int, Floats v) { return v * kept; });
    f([=, keys = task.keys, threshold = p.threshold](int c, Floats v)
          __attribute__((always_inline)) {
            return v * (dropout_draws(load<Bits>(keys + c), t) < threshold ? dropped : kept);
          });
  }

  // Makes line i of n frame start + i - before, up to `after` frames past the tile.
  void stage_input(int before, int after) const {
    const int width = task.width;
    for (int i = carry(task.n, before + after); i < frames + before + after; ++i) {
      const int64_t t = start + i - before;
      float* to = task.n[i];
      if (piece.has_input(t) && !task.gate_fetches()) strip.prefetch(p.x, b, t + kAhead);
      const float *x = task.input(piece, t, to), *gain = task.norm_weight, *shift = task.norm_bias;
      if (!p.stats || !piece.has_input(t)) {
        for (int c = 0; x != to && c < width; c += kLanes) store(to + c, load<Floats>(x + c));
        continue;
      }
      const float* stats = p.stats + 2 * (b * p.x.time + t);
      const float mean = stats[0], scale = stats[1];
      x = activate(p.activation, x, width, to);
      for (int c = 0; c < width; c += kLanes) {
        const Floats standard = (load<Floats>(x + c) - mean) * scale;
        store(to + c, standard * load<Floats>(gain + c) + load<Floats>(shift + c));
      }
    }
  }

  // Calls finish(i, sums) for lines `first` to `end`, a run at a time. plan(fetches, t) says what
  // to fetch during the run from line t - start: what finishing it will touch, and a share of the
  // next tile's input.
  template <int Step, class F, class G>
  FASTCTC_INLINE void convolve(const Line* window, int first, int end, F plan, G finish) const {
    for (; first < end; first += kRun) {
      Fetches fetches;
      plan(fetches, start + first);
      const Line* w = Step > 0 ? task.weights : task.weights + halo;
      convolve_run<Step>(w, p.taps, window + first, task.width, fetches, task.results);
      for (int i = first; i < min(first + kRun, end); ++i) finish(i, task.results[i - first]);
    }
  }

  // Turns frame t's sums into output_act(y), and gives its slope unless that is null.
  void activate_sums(int64_t t, float* sums, float* slope) const {
    task.add(sums, task.bias, sums);
    if (adds_x(p)) task.add(sums, task.read(task.x, b, t, task.first_buffer), sums);
    activate(p.output_activation, sums, task.width, sums, slope);
  }

  void forward(const Rows& out) const {
    const int width = task.width;
    const bool plain = p.output_activation == Activation::none && !adds_x(p);
    const float* bias = plain ? task.bias : task.zeros;
    stage_input(p.left, right);
    const auto plan = [&](Fetches& fetches, int64_t t) {
      fetches.add(strip, p.gate, b, t, kRun);
      fetches.add(strip, out, b, t, kRun);
      if (task.gate_fetches()) return;
      fetches.add(strip, p.x, b, t + kTile + right, kRun);
      fetches.add(strip, p.input_gate, b, t + kTile + right, kRun);
    };
    convolve<1>(task.n, 0, frames, plan, [&](int i, float* sums) {
      const int64_t t = start + i;
      if (!plain) activate_sums(t, sums, nullptr);
      const float* gate = p.gate.data ? task.read(task.gate, b, t, task.first_buffer) : nullptr;
      if (gate) gate = activate(p.activation, gate, width, task.first_buffer);
      strip.write(out, b, t, task.second_buffer, [&](float* to) {
        with_dropout(t, [=](auto drop) {
          for (int c = 0; c < width; c += kLanes) {
            const Floats y = load<Floats>(sums + c) + load<Floats>(bias + c);
            store(to + c, drop(c, gate ? y * load<Floats>(gate + c) : y));
          }
        });
      });
    });
  }

  // Makes line i of dy, and of gate_factor = d * act'(gate), frame start + i - right.
  void stage_upstream(const Rows& upstream) const {
    const int width = task.width;
    if (p.gate.data) carry(task.gate_factor, halo);
    for (int i = carry(task.dy, halo); i < frames + halo; ++i) {
      const int64_t t = start + i - right;
      float *dy = task.dy[i], *gate_factor = task.gate_factor[i];
      if (!piece.has_result(t)) {
        __builtin_memset(dy, 0, kStrip * sizeof(float));
        continue;
      }
      strip.prefetch(upstream, b, t + kAhead);
      if (p.gate.data) strip.prefetch(p.gate, b, t + kAhead);
      const float* from = task.read(task.upstream, b, t, dy);
      const float* gate = p.gate.data ? task.read(task.gate, b, t, task.first_buffer) : nullptr;
      if (gate) gate = activate(p.activation, gate, width, task.first_buffer, gate_factor);
      const bool sloped = p.activation != Activation::none;
      with_dropout(t, [=](auto drop) {
        for (int c = 0; c < width; c += kLanes) {
          Floats d = drop(c, load<Floats>(from + c));
          if (gate) {
            store(gate_factor + c, sloped ? d * load<Floats>(gate_factor + c) : d);
            d *= load<Floats>(gate + c);
          }
          store(dy + c, d);
        }
      });
    }
  }

  // The same for dy alone, by way of y, which gives the gate's gradient at once.
  void stage_upstream_after_y(const ConvBackwardParams& q) const {
    const auto plan = [&](Fetches& fetches, int64_t t) {
      const int64_t first = max<int64_t>(t - right, 0);
      fetches.add(strip, q.upstream, b, first, kRun);
      fetches.add(strip, p.gate, b, first, kRun);
      fetches.add(strip, q.grad_gate, b, first, kRun);
    };
    convolve<1>(task.n, carry(task.dy, halo), frames + halo, plan, [&](int i, float* y) {
      const int64_t t = start + i - right;
      float *dy = task.dy[i], *slope = task.third_buffer;
      if (!piece.has_result(t)) return void(__builtin_memset(dy, 0, kStrip * sizeof(float)));
      activate_sums(t, y, slope);
      const float* d = task.read(task.upstream, b, t, dy);
      if (q.grad_gate.data && piece.owns(t)) {
        strip.write(q.grad_gate, b, t, y,
                    [&](float* to) { task.multiply(piece.factor, d, y, to); });
      }
      task.multiply(piece.factor, d, p.output_activation == Activation::none ? nullptr : slope, dy);
      if (p.gate.data) task.multiply(1, dy, task.read(task.gate, b, t, task.first_buffer), dy);
    });
  }

  // Frame j of the state reaches results 0 to j, which are all in the first tile's window.
  void write_state_gradient(const Rows& grad, const Line* dy) const {
    for (int j = 0; j < p.left; ++j) {
      strip.write(grad, b, j, task.first_buffer, [&](float* to) {
        for (int c = 0; c < task.width; c += kLanes) {
          Floats sum{};
          for (int k = 0; k <= j; ++k) {
            sum += load<Floats>(task.weights[k] + c) * load<Floats>(dy[j - k] + c);
          }
          store(to + c, sum);
        }
      });
    }
  }

  void backward(const ConvBackwardParams& q, const Rows& dn, Line* sums) const {
    const int width = task.width;
    const Order order = order_of(q);
    const Line *dy = task.dy + right, *n = task.n + (order == Order::y_first ? right : 0);
    if (order == Order::y_first) {
      stage_input(halo, halo);
      stage_upstream_after_y(q);
    } else {
      if (order == Order::usual && (q.grad_gate.data || q.grad_weight.data))
        stage_input(p.left, right);
      stage_upstream(q.upstream);
    }

    for (int c = 0; q.grad_bias.data && c < width; c += kLanes) {
      Floats sum{};
      for (int i = 0; i < frames; ++i) sum += load<Floats>(dy[i] + c);
      store(sums[0] + c, load<Floats>(sums[0] + c) + sum);
    }
    if (q.grad_initial_state.data && start == 0) write_state_gradient(q.grad_initial_state, dy);
    if (order == Order::n_last) return finish_with_n(q, sums);
    if (q.grad_weight.data) {
      Fetches fetches;
      const int64_t next = start + kTile + (order == Order::y_first ? halo : right);
      fetches.add(strip, p.x, b, next, kTile);
      fetches.add(strip, p.input_gate, b, next, kTile);
      add_weight_gradient(dy, frames, n, p.taps, width, fetches, sums + 1);
    }
    // Each of the other two fetches its result, and one input of the next tile's dy.
    const auto plan = [&](const Rows& result, const Rows& input) {
      return [&](Fetches& fetches, int64_t t) {
        fetches.add(strip, result, b, t, kRun);
        fetches.add(strip, input, b, t + kTile + p.left, kRun);
      };
    };
    if (q.grad_gate.data && order == Order::usual) {
      convolve<1>(n, 0, frames, plan(q.grad_gate, p.gate), [&](int i, const float* y) {
        const float *factor = task.gate_factor[right + i], *bias = task.bias;
        strip.write(q.grad_gate, b, start + i, task.first_buffer, [=](float* to) {
          for (int c = 0; c < width; c += kLanes) {
            store(to + c,
                  (load<Floats>(y + c) + load<Floats>(bias + c)) * load<Floats>(factor + c));
          }
        });
      });
    }
    if (!dn.data && !q.grad_input_gate.data) return;
    convolve<-1>(task.dy, 0, frames, plan(dn, q.upstream), [&](int i, float* from) {
      if (p.input_gate.data) return task.through_input_gate(q, b, start + i, from, dy[i], from);
      strip.write(dn, b, start + i, task.first_buffer, [=](float* to) {
        for (int c = 0; c < width; c += kLanes) store(to + c, load<Floats>(from + c));
      });
    });
  }

  // dw[K - 1 - k] = sum over t of n[t] dy[t + k - right], which needs only the tile's own n.
  void finish_with_n(const ConvBackwardParams& q, Line* sums) const {
    const int live = min<int64_t>(frames, piece.stop - start);
    if (q.grad_x.data || q.grad_input_gate.data) {
      const auto plan = [&](Fetches& fetches, int64_t t) {
        fetches.add(strip, p.x, b, t, kRun);
        fetches.add(strip, p.input_gate, b, t, kRun);
      };
      convolve<-1>(task.dy, 0, live, plan, [&](int i, const float* dn) {
        task.through_input_gate(q, b, start + i, dn, task.dy[right + i], task.n[i]);
      });
    } else if (q.grad_weight.data) {
      stage_input(0, 0);
    }
    if (!q.grad_weight.data || live <= 0) return;
    Fetches fetches;
    fetches.add(strip, q.upstream, b, start + kTile + p.left, kTile);
    add_weight_gradient(task.n, live, task.dy, p.taps, task.width, fetches, sums + 1);
  }
};

void stage_keys(const Task& task, int64_t b) {
  for (int c = 0; task.p.seed && c < task.width; c += kLanes) {
    store(task.keys + c, dropout_keys(*task.p.seed, b, task.strip.first + c));
  }
}

}  // namespace

void tiles_forward(const Task& task, const Rows& out, const Piece& piece) {
  stage_keys(task, piece.b);
  for (int64_t t = piece.first; t < piece.end; t += kTile) Tile{task, piece, t}.forward(out);
}

void tiles_backward(const Task& task, const ConvBackwardParams& q, const Rows& dn, Line* sums,
                    const Piece& piece) {
  stage_keys(task, piece.b);
  for (int64_t t = piece.first; t < piece.end; t += kTile)
    Tile{task, piece, t}.backward(q, dn, sums);
}

bool tiles_reverse_taps(const ConvBackwardParams& q) { return order_of(q) == Order::n_last; }

}  // namespace fastctc::cpu::FASTCTC_ISA
