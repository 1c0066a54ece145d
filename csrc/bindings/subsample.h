// The parameters of the subsampling's kernels, from Python's values.
#pragma once

#include "bindings/common.h"
#include "shared/conv/subsample.h"

namespace fastctc {
namespace python {

// In fastctc/_primitives/subsample.py.
struct SubsampleProblem {
  FASTCTC_FIELDS(image, filters, lengths, time, bins, left, activation);
};
struct SubsampleGradients {
  FASTCTC_FIELDS(by_filters, by_patches);
};

// In fastctc/backends/cpu.py.
struct SubsampleForwardCall {
  FASTCTC_FIELDS(problem, out, allocator);
};
struct SubsampleBackwardCall {
  FASTCTC_FIELDS(problem, upstream, out, allocator);
};

}  // namespace python

inline SubsampleParams subsample_params(const python::SubsampleProblem& problem) {
  return {
      .image = problem.image,
      .filters = problem.filters,
      .lengths = problem.lengths,
      .batch = problem.image.size(0),
      .out_time = problem.image.size(1) / 4,
      .out_bins = problem.image.size(2) / 4,
      .channels = problem.filters.size(1),
      .time = problem.time,
      .bins = problem.bins,
      .left = problem.left,
      .activation = problem.activation.one_of<SubsampleActivation>(
          {{"relu", SubsampleActivation::relu}, {"silu", SubsampleActivation::silu}}),
  };
}

inline SubsampleForwardParams subsample_forward_params(const python::SubsampleForwardCall& call) {
  return {.problem = subsample_params(call.problem), .out = call.out};
}

inline SubsampleBackwardParams subsample_backward_params(
    const python::SubsampleBackwardCall& call) {
  const python::SubsampleGradients out = call.out;
  return {
      .problem = subsample_params(call.problem),
      .upstream = call.upstream,
      .by_filters = out.by_filters,
      .by_patches = out.by_patches,
  };
}

}  // namespace fastctc
