// The parameters of forced alignment, from Python's values.
#pragma once

#include "bindings/fields.h"
#include "shared/align/params.h"

namespace fastctc {
namespace python {

// In fastctc/_primitives/align.py.
struct AlignProblem {
  FASTCTC_FIELDS(x, targets, input_lengths, target_lengths, blank, longest, from_logits, wildcard);
};
struct Alignment {
  FASTCTC_FIELDS(labels, scores, found);
};

}  // namespace python

inline AlignParams align_params(const python::AlignProblem& problem, const python::Alignment& out) {
  const bool has_wildcard = !problem.wildcard.is_none();
  return {
      .x = problem.x,
      .targets = problem.targets,
      .input_lengths = problem.input_lengths,
      .target_lengths = problem.target_lengths,
      .blank = problem.blank,
      .longest = problem.longest,
      .from_logits = problem.from_logits,
      .target_width = problem.targets.size(1),
      .has_wildcard = has_wildcard,
      .wildcard = has_wildcard ? int64_t(problem.wildcard) : 0,
      .labels = out.labels,
      .scores = out.scores,
      .found = out.found,
  };
}

}  // namespace fastctc
