// The parameters of a divergence's kernels, from Python's values.
#pragma once

#include "bindings/fields.h"
#include "shared/tokens/divergence.h"

namespace fastctc {
namespace python {

// In fastctc/_primitives/divergence.py.
struct DivergenceOptions {
  FASTCTC_FIELDS(kind, beta, scale, softcap, teacher_scale, teacher_softcap, floor);
};
struct DivergenceRows {
  FASTCTC_FIELDS(x, teacher, live, class_weight, options);
};
struct DivergenceProblem {
  FASTCTC_FIELDS(rows, summary, with_scan, with_sums);
};
struct HardTerms {
  FASTCTC_FIELDS(labels, terms, temperature, hard_weight);
};
struct DivergenceGradient {
  FASTCTC_FIELDS(rows, summary, factor, z_loss, hard, grad);
};

}  // namespace python

inline DivergenceOptions divergence_options_of(const python::DivergenceOptions& options) {
  const double beta = options.beta;
  return {
      .kind = options.kind.one_of<DivergenceKind>({
          {"forward", DivergenceKind::forward},
          {"reverse", DivergenceKind::reverse},
          {"mixed", DivergenceKind::mixed},
          {"probabilities", DivergenceKind::probabilities},
      }),
      .beta = float(beta),
      .one_minus_beta = float(1 - beta),
      .scale = options.scale,
      .softcap = options.softcap,
      .teacher_scale = options.teacher_scale,
      .teacher_softcap = options.teacher_softcap,
      .floor = options.floor,
  };
}

inline DivergenceRows divergence_rows_of(const python::DivergenceRows& rows) {
  return {
      .x = rows.x,
      .teacher = rows.teacher,
      .live = rows.live,
      .class_weight = rows.class_weight,
      .options = divergence_options_of(rows.options),
  };
}

inline HardTerms hard_terms_of(const python::HardTerms& hard) {
  return {
      .labels = hard.labels,
      .terms = hard.terms,
      .temperature = hard.temperature,
      .hard_weight = hard.hard_weight,
  };
}

inline DivergenceParams divergence_params(const python::DivergenceProblem& problem) {
  return {
      .rows = divergence_rows_of(problem.rows),
      .summary = problem.summary,
      .with_scan = problem.with_scan,
      .with_sums = problem.with_sums,
  };
}

inline DivergenceGradientParams divergence_gradient_params(
    const python::DivergenceGradient& problem) {
  return {
      .rows = divergence_rows_of(problem.rows),
      .summary = problem.summary,
      .factor = problem.factor,
      .z_loss = problem.z_loss,
      .hard = problem.hard.is_none() ? HardTerms{} : hard_terms_of(problem.hard),
      .grad = problem.grad,
  };
}

}  // namespace fastctc
