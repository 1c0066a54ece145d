// The parameters of CTC's kernels, and of its fused heads', from Python's values.
#pragma once

#include "bindings/fields.h"
#include "shared/ctc/params.h"

namespace fastctc {
namespace python {

// In fastctc/_primitives/lattice.py.
struct CtcLabels {
  FASTCTC_FIELDS(targets, input_lengths, target_lengths, sample_weight, normalizer);
};
struct CtcOptions {
  FASTCTC_FIELDS(blank, longest, reduction, zero_infinity);
};
struct CtcProblem {
  FASTCTC_FIELDS(x, labels, options, from_logits, need_grad, segment);
};
struct CtcResults {
  FASTCTC_FIELDS(loss, scale, frames, stats, columns, posterior);
};
struct ColumnsProblem {
  FASTCTC_FIELDS(shape, labels, options);
};
struct CtcColumns {
  FASTCTC_FIELDS(frames, sizes, columns, places);
};

// In fastctc/_primitives/chunks.py.
struct Lattice {
  FASTCTC_FIELDS(frames, scale, columns, label_logits, stats, posterior);
};
struct CtcChunk {
  FASTCTC_FIELDS(logits, mode, rows, bias, lattice, upstream, excess, feedback, scratch);
};

// In fastctc/_primitives/ctc_head.py.
struct LabelLayer {
  FASTCTC_FIELDS(columns, weight, offsets, targets, sizes);
};

// In fastctc/backends/native.py.
struct CtcLabelsCall {
  FASTCTC_FIELDS(problem, out);
};

}  // namespace python

// Of the results, this has only the columns, which every step needs.
inline CtcForwardParams ctc_problem_params(const Rows& x, const python::CtcLabels& labels,
                                           const python::CtcOptions& options,
                                           const Value& columns) {
  const bool padded = labels.targets.dimensions() == 2;
  return {
      .x = x,
      .targets = labels.targets,
      .target_width = labels.targets.size(padded ? 1 : 0),
      .padded = padded,
      .input_lengths = labels.input_lengths,
      .target_lengths = labels.target_lengths,
      .weight = labels.sample_weight,
      .normalizer = labels.normalizer,
      .blank = options.blank,
      .longest = options.longest,
      .reduction = options.reduction.one_of<Reduction>(
          {{"none", Reduction::none}, {"sum", Reduction::sum}, {"mean", Reduction::mean}}),
      .zero_infinity = options.zero_infinity,
      .loss = nullptr,
      .scale = nullptr,
      .frames = nullptr,
      .stats = nullptr,
      .columns = columns,
      .posterior = nullptr,
      .max_columns = columns.size(1),
  };
}

// The kernels tell `from_logits` and `need_grad` by whether there are stats and a posterior.
inline CtcForwardParams ctc_forward_params(const python::CtcProblem& problem,
                                           const python::CtcResults& out) {
  const Rows x = problem.x;
  auto params = ctc_problem_params(x, problem.labels, problem.options, out.columns);
  params.loss = out.loss;
  params.scale = out.scale;
  params.frames = out.frames;
  params.stats = out.stats;
  params.posterior = out.posterior;
  return params;
}

// To find the label columns, the kernels need only the shape of the logits.
inline CtcForwardParams columns_params(const python::ColumnsProblem& problem,
                                       const Value& columns) {
  const auto shape = problem.shape.object.cast<pybind11::tuple>();
  Rows x{};
  x.batch = shape[0].cast<int64_t>();
  x.time = shape[1].cast<int64_t>();
  x.width = shape[2].cast<int64_t>();
  return ctc_problem_params(x, problem.labels, problem.options, columns);
}

struct CtcLabelsParams {
  CtcForwardParams problem;
  CtcColumns out;
};

inline CtcLabelsParams ctc_labels_params(const python::CtcLabelsCall& call) {
  const python::CtcColumns out = call.out;
  const CtcForwardParams problem = columns_params(call.problem, out.columns);
  const CtcColumns columns{
      .frames = out.frames,
      .sizes = out.sizes,
      .columns = problem.columns,
      .places = out.places,
      .max_columns = problem.max_columns,
      .longest = problem.longest,
  };
  return {.problem = problem, .out = columns};
}

inline CtcChunkParams ctc_chunk_params(const python::CtcChunk& chunk) {
  const python::Lattice lattice = chunk.lattice;
  const bool consecutive = PyLong_Check(chunk.rows.object.ptr());
  return {
      .logits = chunk.logits,
      .bias = chunk.bias,
      .feedback = chunk.feedback,
      .mode = chunk.mode.one_of<ChunkMode>({{"loss", ChunkMode::loss},
                                            {"softmax", ChunkMode::softmax},
                                            {"gradient", ChunkMode::gradient},
                                            {"feedback", ChunkMode::feedback}}),
      .rows = consecutive ? nullptr : static_cast<const int64_t*>(chunk.rows),
      .first_row = consecutive ? int64_t(chunk.rows) : 0,
      .frames = lattice.frames,
      .scale = lattice.scale,
      .columns = lattice.columns,
      .label_logits = lattice.label_logits,
      .label_stats = lattice.stats,
      .posterior = lattice.posterior,
      .upstream = chunk.upstream,
      .excess = chunk.excess,
      .scratch = chunk.scratch,
      .time = lattice.label_logits.size(1),
      .max_columns = lattice.label_logits.size(2),
  };
}

}  // namespace fastctc
