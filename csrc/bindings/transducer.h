// The parameters of a transducer's kernels, from Python's values.
#pragma once

#include "bindings/common.h"
#include "shared/transducer/params.h"

namespace fastctc {
namespace python {

// In fastctc/_primitives/cells.py.
struct Transcripts {
  FASTCTC_FIELDS(frames, sizes, labels);
};
struct CellRows {
  FASTCTC_FIELDS(x, cells, transcripts, blank, from_logits);
};
struct CellGradient {
  FASTCTC_FIELDS(rows, terms, factor, clamp, grad);
};

// In fastctc/_primitives/transducer.py.
struct ArcOptions {
  FASTCTC_FIELDS(blank, durations, from_logits, sigma, delay_penalty, fastemit_lambda);
};
struct TransducerProblem {
  FASTCTC_FIELDS(scores, transcripts, options);
};
struct TransducerResults {
  FASTCTC_FIELDS(nll, shares, terms);
};

// In fastctc/_primitives/joiner.py.
struct Joiner {
  FASTCTC_FIELDS(encoder, predictor, activation, seed, dropout);
};
struct JoinerCells {
  FASTCTC_FIELDS(joiner, transcripts, cells);
};
struct JoinerScores {
  FASTCTC_FIELDS(joiner, transcripts, columns, weight, bias, scores);
};
struct JoinerGradient {
  FASTCTC_FIELDS(rows, upstream, by_encoder, by_predictor);
};

// In fastctc/backends/cpu.py.
struct CellScoresCall {
  FASTCTC_FIELDS(rows, scores);
};
struct TransducerCall {
  FASTCTC_FIELDS(problem, out, allocator);
};
struct JoinerRowsCall {
  FASTCTC_FIELDS(rows, out);
};
struct JoinerScoresCall {
  FASTCTC_FIELDS(problem, allocator);
};

}  // namespace python

inline CellGrid grid_of(const python::Transcripts& transcripts, int64_t time) {
  return {
      .batch = transcripts.labels.size(0),
      .time = time,
      .states = transcripts.labels.size(1),
      .frames = transcripts.frames,
      .sizes = transcripts.sizes,
      .labels = transcripts.labels,
  };
}

// `fields` are the cells' scores or terms.
inline CellRowsParams cell_rows_params(const python::CellRows& rows, const Value& fields) {
  return {
      .grid = grid_of(rows.transcripts, fields.size(1)),
      .x = rows.x,
      .stride_b = rows.cells.is_none() ? strides_of(rows.x.object)[0].cast<int64_t>() : 0,
      .cells = rows.cells,
      .blank = rows.blank,
      .durations = int(fields.size(3) - kTokenFields),
      .from_logits = rows.from_logits,
  };
}

inline CellScoresParams cell_scores_params(const python::CellScoresCall& call) {
  return {.rows = cell_rows_params(call.rows, call.scores), .scores = call.scores};
}

inline CellGradientParams cell_gradient_params(const python::CellGradient& problem) {
  return {
      .rows = cell_rows_params(problem.rows, problem.terms),
      .terms = problem.terms,
      .factor = problem.factor,
      .clamp = problem.clamp,
      .grad = problem.grad,
  };
}

inline Durations durations_of(const Value& tuple) {
  Durations durations{};
  for (const pybind11::handle frames : tuple.object) {
    if (durations.count == kMaxDurations) throw pybind11::value_error("too many durations");
    durations.frames[durations.count++] = frames.cast<int32_t>();
  }
  return durations;
}

inline TransducerParams transducer_params(const python::TransducerCall& call) {
  const python::TransducerProblem problem = call.problem;
  const python::ArcOptions options = problem.options;
  const python::TransducerResults out = call.out;
  return {
      .grid = grid_of(problem.transcripts, problem.scores.size(1)),
      .scores = problem.scores,
      .blank = options.blank,
      .durations = durations_of(options.durations),
      .from_logits = options.from_logits,
      .sigma = options.sigma,
      .delay_penalty = options.delay_penalty,
      .fastemit_lambda = options.fastemit_lambda,
      .nll = out.nll,
      .shares = out.shares,
      .terms = out.terms,
  };
}

inline JoinerActivation joiner_activation_of(const Value& name) {
  if (name.is_none()) return JoinerActivation::none;
  return name.one_of<JoinerActivation>({{"relu", JoinerActivation::relu},
                                        {"leaky_relu", JoinerActivation::leaky_relu},
                                        {"tanh", JoinerActivation::tanh},
                                        {"sigmoid", JoinerActivation::sigmoid}});
}

inline JoinerParams joiner_params(const python::Joiner& joiner, const Value& transcripts) {
  const python::DropoutRule dropout = joiner.dropout;
  return {
      .grid = grid_of(transcripts, joiner.encoder.size(1)),
      .encoder = joiner.encoder,
      .predictor = joiner.predictor,
      .width = joiner.encoder.size(2),
      .activation = joiner_activation_of(joiner.activation),
      .seed = joiner.seed,
      .threshold = dropout.threshold,
      .kept_scale = dropout.kept_scale,
  };
}

inline JoinerRowsParams joiner_rows_params(const python::JoinerRowsCall& call) {
  const python::JoinerCells rows = call.rows;
  return {
      .joiner = joiner_params(rows.joiner, rows.transcripts),
      .cells = rows.cells,
      .out = call.out,
  };
}

inline JoinerScoresParams joiner_scores_params(const python::JoinerScoresCall& call) {
  const python::JoinerScores problem = call.problem;
  return {
      .joiner = joiner_params(problem.joiner, problem.transcripts),
      .columns = problem.columns,
      .max_columns = problem.columns.size(1),
      .weight = problem.weight,
      .bias = problem.bias,
      .durations = int(problem.scores.size(3) - kTokenFields),
      .scores = problem.scores,
  };
}

inline JoinerGradientParams joiner_gradient_params(const python::JoinerGradient& problem) {
  const python::JoinerCells rows = problem.rows;
  return {
      .joiner = joiner_params(rows.joiner, rows.transcripts),
      .cells = rows.cells,
      .count = rows.cells.size(0),
      .upstream = problem.upstream,
      .by_encoder = problem.by_encoder,
      .by_predictor = problem.by_predictor,
  };
}

}  // namespace fastctc
