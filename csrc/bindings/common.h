// The parameters of the kernels that several families share, from Python's values.
#pragma once

#include "bindings/fields.h"
#include "shared/common/params.h"

namespace fastctc {
namespace python {

// In fastctc/_primitives/rows.py.
struct RowGradient {
  FASTCTC_FIELDS(x, grad, stats, frames, scale, upstream, columns, posterior, dense, time_major);
};

// In fastctc/_primitives/dropout.py.
struct DropoutRule {
  FASTCTC_FIELDS(threshold, kept_scale);
};

// In fastctc/backends/native.py.
struct RescaleCall {
  FASTCTC_FIELDS(source, factor, sink, elements);
};

}  // namespace python

inline RowGradientParams row_gradient_params(const python::RowGradient& problem) {
  const bool time_major = problem.time_major;
  const Rows x = problem.x;
  const Rows grad = problem.grad;
  return {
      .x = time_major ? from_time_major(x) : x,
      .grad = time_major ? from_time_major(grad) : grad,
      .stats = problem.stats,
      .frames = problem.frames,
      .scale = problem.scale,
      .upstream = problem.upstream,
      .columns = problem.columns,
      .posterior = problem.posterior,
      .dense = problem.dense.one_of<DenseFrames>({{"none", DenseFrames::none},
                                                  {"all", DenseFrames::all},
                                                  {"normalised", DenseFrames::normalised}}),
      .max_columns = problem.columns.size(1),
  };
}

inline RescaleParams rescale_params(const python::RescaleCall& call) {
  return {
      .from = call.source,
      .from_dtype = call.source.dtype(),
      .to = call.sink,
      .to_dtype = call.sink.dtype(),
      .count = call.elements,
      .factor = call.factor,
  };
}

}  // namespace fastctc
