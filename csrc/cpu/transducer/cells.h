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

// The sum over the first `tokens` classes but the blank and the label. A block that has one of
// those, or the row's end, is copied so that they can be struck out.
template <class Format>
FASTCTC_INLINE RunningSum sum_of_others(const Row<Format> x, int64_t tokens, int64_t blank,
                                        int64_t label) {
  RunningSum sum;
  for (int64_t start = 0; start < tokens; start += kBlock) {
    const int64_t count = min(kBlock, tokens - start);
    const auto is_inside = [=](int64_t v) { return v >= start && v < start + count; };
    if (count == kBlock && !is_inside(blank) && !is_inside(label)) {
      sum.add(x, start, start + kBlock, nullptr);
      continue;
    }
    alignas(64) float copy[kBlock];
    for (int64_t v = 0; v < count; v += kLanes) {
      prefetch_ahead(x, start + v);
      const Ints at = lane_index() + int32_t(start + v);
      const Ints is_other =
          (at != int32_t(blank)) & (at != int32_t(label)) & (at < int32_t(tokens));
      store(copy + v, is_other ? x.read_some(start + v) : splat(-kInf));
    }
    sum.add(Row<Float32>(copy, kBlock), 0, round_up(count, kLanes), nullptr);
  }
  return sum;
}

// `x` has the tokens, and then the durations.
template <class Format>
FASTCTC_INLINE void write_scores(const Row<Format> x, int durations, int64_t blank, int64_t label,
                                 bool from_logits, float* scores) {
  const int64_t tokens = x.width - durations;
  const RunningSum others = from_logits ? sum_of_others(x, tokens, blank, label) : RunningSum{};
  scores[kBlankField] = element(x, blank);
  scores[kLabelField] = label >= 0 ? element(x, label) : -kInf;
  scores[kTopField] = others.top;
  scores[kRestField] = float(others.sum);
  for (int i = 0; i < durations; ++i) scores[kTokenFields + i] = element(x, tokens + i);
}

}  // namespace fastctc::cpu::FASTCTC_ISA
