// The hidden rows of a chunk's cells, and what their gradient adds to the encoder's and the
// predictor's. Both are small beside the products that lie between them.
#include "cpu/instruction_set.h"
#include "cpu/transducer/hidden.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int64_t kLineFloats = 16;

template <JoinerActivation kActivation, class Format>
void hidden_row(const JoinerParams p, Place place, const Row<Format> out) {
  if (!place.counts(p.grid)) return clear_row(out);
  const CellInputs cell = CellInputs::at(p, place);
  for_each_vector(0, p.width, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
    Floats hidden = activated<kActivation>(cell.sum(c, count));
    if (p.seed) hidden *= cell.kept(p, dropout_keys(*p.seed, place.sample, c));
    write_some(out, c, count, hidden);
  });
}

// For the channels from `begin` to `end`, of all cells in their order.
template <JoinerActivation kActivation>
void add_gradients(const JoinerGradientParams& params, int64_t begin, int64_t end) {
  const JoinerParams p = params.joiner;
  for (int64_t i = 0; i < params.count; ++i) {
    const Place place = Place::of_cell(p.grid, params.cells[i]);
    if (!place.counts(p.grid)) continue;
    const CellInputs cell = CellInputs::at(p, place);
    const float* upstream = params.upstream + i * p.width;
    const Row<Float32> by_encoder(params.by_encoder + (cell.encoder - p.encoder), p.width);
    const Row<Float32> by_predictor(params.by_predictor + (cell.predictor - p.predictor), p.width);
    for_each_vector(begin, end, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
      Floats by_hidden = load_some(upstream + c, count);
      if (p.seed) by_hidden *= cell.kept(p, dropout_keys(*p.seed, place.sample, c));
      const Floats by_sum = through_activation<kActivation>(cell.sum(c, count), by_hidden);
      write_some(by_encoder, c, count, load_some(by_encoder.data + c, count) + by_sum);
      write_some(by_predictor, c, count, load_some(by_predictor.data + c, count) + by_sum);
    });
  }
}

}  // namespace

void joiner_rows(const JoinerRowsParams& p, int threads) {
  if (p.joiner.width == 0) return;
  with_activation(p.joiner.activation, [&](auto activation) {
    with_format(p.out.dtype, [&](auto format) {
      for_each_row(p.out, threads, [&](int64_t, int64_t i) {
        const Place place = Place::of_cell(p.joiner.grid, p.cells[i]);
        hidden_row<decltype(activation)::value>(p.joiner, place,
                                                Row<decltype(format)>(p.out, 0, i));
      });
    });
  });
}

// Each thread has channels of its own, so the order of the additions does not depend on threads.
void joiner_gradient(const JoinerGradientParams& p, int threads) {
  const int64_t width = p.joiner.width;
  if (width == 0) return;
  if (p.count * width < kMinTaskElements) threads = 1;
  const int64_t share = round_up(ceil_div(width, threads), kLineFloats);
  with_activation(p.joiner.activation, [&](auto activation) {
    parallel_for(ceil_div(width, share), threads, [&](int64_t task, int) {
      add_gradients<decltype(activation)::value>(p, task * share, min(width, (task + 1) * share));
    });
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
