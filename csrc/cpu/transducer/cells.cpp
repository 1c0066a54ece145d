// A transducer's cells on the rows primitive: each row's scores, and its gradient from the terms.
//
//   grad = factor * rest * exp(x - top), but for the blank, the label and the durations
//
// Each kernel reads an element from memory once and takes one exponential of it. The gradient does
// not read the rows of cells that no path reaches.
#include "cpu/transducer/cells.h"

#include "cpu/instruction_set.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

// Calls visit(place, row) for every row, on all threads.
template <class Format, class F>
void for_each_cell(const CellRowsParams& p, int threads, F visit) {
  const CellGrid& grid = p.grid;
  if (p.cells) {
    return for_each_row(p.x, threads, [&](int64_t, int64_t i) {
      visit(Place::of_cell(grid, p.cells[i]), Row<Format>(p.x, 0, i));
    });
  }
  Rows in_order = p.x;  // only its shape and the order of its strides matter
  in_order.batch = 1;
  in_order.time = grid.batch * grid.time;
  in_order.width = grid.states * p.x.width;
  in_order.stride_b = in_order.stride_t;
  for_each_row(in_order, threads, [&](int64_t, int64_t row) {
    const int64_t sample = row / grid.time, frame = row % grid.time;
    for (int64_t state = 0; state < grid.states; ++state) {
      Row<Format> x(p.x, frame, state);
      x.data += sample * p.stride_b;
      visit(Place{sample, frame, state}, x);
    }
  });
}

template <class Format>
FASTCTC_INLINE void set_element(const Row<Format>& row, int64_t v, float value) {
  row.data[v * row.stride] = Format::narrow(splat(value))[0];
}

template <class Format>
FASTCTC_INLINE void gradient_row(const CellGradientParams& p, Place place, const Row<Format> x,
                                 const Row<Format> grad) {
  const CellGrid& grid = p.rows.grid;
  if (!place.counts(grid)) return clear_row(grad);
  const float factor = p.factor[place.sample];
  if (factor != factor) return map_row(grad, [](Floats) { return splat(kNan); }, x);

  const int durations = p.rows.durations;
  const float* terms = p.terms + place.cell(grid) * (kTokenFields + durations);
  const float top = terms[kTopField], rest = terms[kRestField];
  const float bound = p.clamp > 0 ? p.clamp : kInf;
  // The others' gradient is positive. What this writes in the remaining columns is replaced below.
  if (rest == 0) {
    clear_row(grad);
  } else if (rest <= bound) {
    map_row(grad, [top, scale = rest * factor](Floats v) { return exp(v - top) * scale; }, x);
  } else {
    map_row(grad, [=](Floats v) { return min(splat(bound), exp(v - top) * rest) * factor; }, x);
  }

  const auto bounded = [=](float term) { return max(-bound, min(bound, term)) * factor; };
  set_element(grad, p.rows.blank, bounded(terms[kBlankField]));
  const int64_t label = place.label(grid);
  if (label >= 0) set_element(grad, label, bounded(terms[kLabelField]));
  for (int i = 0; i < durations; ++i) {
    set_element(grad, x.width - durations + i, terms[kTokenFields + i] * factor);
  }
}

}  // namespace

void cell_scores(const CellScoresParams& p, int threads) {
  const CellRowsParams& rows = p.rows;
  with_format(rows.x.dtype, [&](auto format) {
    using Format = decltype(format);
    for_each_cell<Format>(rows, threads, [&](Place place, const Row<Format> x) {
      if (!place.counts(rows.grid)) return;
      float* scores = p.scores + place.cell(rows.grid) * (kTokenFields + rows.durations);
      write_scores(x, rows.durations, rows.blank, place.label(rows.grid), rows.from_logits, scores);
    });
  });
}

void cell_gradient(const CellGradientParams& p, int threads) {
  const CellRowsParams& rows = p.rows;
  const CellGrid& grid = rows.grid;
  with_format(rows.x.dtype, [&](auto format) {
    using Format = decltype(format);
    using Element = typename Format::Element;
    const int64_t classes = rows.x.width;
    if (!rows.cells) {
      ask_for_huge_pages(p.grad, grid.batch * grid.time * grid.states * classes * sizeof(Element));
    }
    for_each_cell<Format>(rows, threads, [&](Place place, const Row<Format> x) {
      const auto* in_whole =
          static_cast<Element*>(p.grad) + (rows.cells ? 0 : place.cell(grid) * classes);
      gradient_row(p, place, x, rows.cells ? x : Row<Format>(in_whole, classes));
    });
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
