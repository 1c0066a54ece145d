// Where a cell is, and its scores from its row of logits.
#pragma once

#include "cpu/common/rows.h"
#include "shared/transducer/params.h"

namespace fastctc::cpu::FASTCTC_ISA {

struct Place {
  int64_t sample, frame, state;

  static FASTCTC_INLINE Place of_cell(const CellGrid& grid, int64_t cell) {
    const int64_t row = cell / grid.states;
    return {row / grid.time, row % grid.time, cell % grid.states};
  }

  FASTCTC_INLINE int64_t cell(const CellGrid& grid) const {
    return (sample * grid.time + frame) * grid.states + state;
  }

  FASTCTC_INLINE bool counts(const CellGrid& grid) const {
    return frame < grid.frames[sample] && state <= grid.sizes[sample];
  }

  // -1 if there is none.
  FASTCTC_INLINE int64_t label(const CellGrid& grid) const {
    return state < grid.sizes[sample] ? grid.labels[sample * grid.states + state] : -1;
  }
};

template <class Format>
FASTCTC_INLINE float element(const Row<Format>& x, int64_t v) {
  return Format::widen(typename Format::Packed{x.data[v * x.stride]})[0];
}

// The tokens that are neither the blank nor the label.
struct OtherTokens {
  float top = -__FLT_MAX__;
  float sum = 0;  // of exp(x - top). NaN passes the maximum by, and is caught here.
};

// Calls edge(values) for the vectors that have the blank, the label or the row's end, with -inf in
// the lanes that are no other token's. It calls stretch(begin, end) for those in between.
template <class Format, class Edge, class Stretch>
FASTCTC_INLINE void for_other_tokens(const Row<Format> x, int32_t blank, int32_t label, Edge edge,
                                     Stretch stretch) {
  const auto struck_out = [=](Floats values, int64_t first) {
    const Ints classes = lane_index() + int32_t(first);
    return (classes == blank) | (classes == label) ? splat(-kInf) : values;
  };
  const int64_t body = x.width / kLanes * kLanes;
  const int64_t specials[] = {min(blank, label), max(blank, label)};
  int64_t done = 0;
  for (const int64_t special : specials) {
    if (special < done || special >= body) continue;
    const int64_t first = special / kLanes * kLanes;
    stretch(done, first);
    edge(struck_out(x.read(first), first));
    done = first + kLanes;
  }
  stretch(done, body);
  if (body < x.width) edge(struck_out(x.read_tail(), max<int64_t>(x.width - kLanes, 0)));
}

// Reads the row twice. The second pass, which is the slower, fetches the next row meanwhile.
template <class Format>
FASTCTC_INLINE OtherTokens sum_of_others(const Row<Format> x, int32_t blank, int32_t label) {
  Floats tops = splat(-__FLT_MAX__), odd = tops;  // a second chain hides the latency of the first
  const auto raise_tops = [&](int64_t v, int64_t end) __attribute__((always_inline)) {
    for (; v + kLanes < end; v += 2 * kLanes) {
      tops = max(x.read(v), tops);
      odd = max(x.read(v + kLanes), odd);
    }
    if (v < end) odd = max(x.read(v), odd);
  };
  for_other_tokens(x, blank, label, [&](Floats values) { tops = max(values, tops); }, raise_tops);
  const float top = fold_max(max(tops, odd));

  const int64_t ahead = max<int64_t>(x.width * sizeof *x.data, kPrefetchBytes);
  Floats sums{};
  const auto add_terms = [&](int64_t begin, int64_t end) __attribute__((always_inline)) {
    for (int64_t start = begin; start < end; start += kBlock) {
      const int64_t block_end = min(start + kBlock, end);
      Floats of_block{};  // so that no chain of additions is long
#pragma GCC unroll 2
      for (int64_t v = start; v < block_end; v += kLanes) {
        prefetch_ahead(x, v, ahead);
        of_block += exp_bounded(x.read(v) - top);
      }
      sums += of_block;
    }
  };
  const auto add_edge = [&](Floats values) { sums += exp_bounded(values - top); };
  for_other_tokens(x, blank, label, add_edge, add_terms);
  return {top, fold_sum(sums)};
}

// `x` has the tokens, and then the durations.
template <class Format>
FASTCTC_INLINE void write_scores(const Row<Format> x, int durations, int64_t blank, int64_t label,
                                 bool from_logits, float* scores) {
  Row<Format> tokens = x;
  tokens.width -= durations;
  const OtherTokens others = from_logits ? sum_of_others(tokens, blank, label) : OtherTokens{};
  scores[kBlankField] = element(x, blank);
  scores[kLabelField] = label >= 0 ? element(x, label) : -kInf;
  scores[kTopField] = others.top;
  scores[kRestField] = others.sum;
  for (int i = 0; i < durations; ++i) scores[kTokenFields + i] = element(x, tokens.width + i);
}

}  // namespace fastctc::cpu::FASTCTC_ISA
