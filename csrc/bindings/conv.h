// The parameters of the convolution's kernels, from Python's values.
#pragma once

#include "bindings/common.h"
#include "shared/conv/params.h"

namespace fastctc {
namespace python {

// In fastctc/_primitives/conv.py.
struct ConvProblem {
  FASTCTC_FIELDS(x, gate, norm_weight, norm_bias, weight, bias, lengths, seed, input_gate,
                 initial_state, seq_idx, left, residual, activation, eps, dropout_p,
                 input_activation, output_activation, full_output);
};
struct ConvResults {
  FASTCTC_FIELDS(out, stats, lengths);
};
struct ConvGradients {
  FASTCTC_FIELDS(x, gate, norm_weight, norm_bias, weight, bias, input_gate, initial_state);
};

// In fastctc/backends/native.py.
struct ConvForwardCall {
  FASTCTC_FIELDS(problem, dropout, out, allocator);
};
struct ConvBackwardCall {
  FASTCTC_FIELDS(problem, dropout, stats, upstream, grads, allocator);
};

}  // namespace python

inline Parameter parameter_of(const Value& tensor) {
  return {.data = tensor, .dtype = tensor.dtype()};
}

inline Activation activation_of(const Value& name) {
  if (name.is_none()) return Activation::none;
  return name.one_of<Activation>(
      {{"gelu", Activation::gelu}, {"silu", Activation::silu}, {"sigmoid", Activation::sigmoid}});
}

inline ConvParams conv_params(const python::ConvProblem& problem,
                              const python::DropoutRule& dropout, const Value& stats) {
  return {
      .x = problem.x,
      .gate = problem.gate,
      .norm_weight = parameter_of(problem.norm_weight),
      .norm_bias = parameter_of(problem.norm_bias),
      .weight = parameter_of(problem.weight),
      .bias = parameter_of(problem.bias),
      .lengths = problem.lengths,
      .seed = problem.seed,
      .taps = int(problem.weight.size(2)),
      .left = problem.left,
      .residual = problem.residual,
      .activation = activation_of(problem.activation),
      .eps = problem.eps,
      .threshold = dropout.threshold,
      .kept_scale = dropout.kept_scale,
      .stats = stats,
      .input_gate = problem.input_gate,
      .initial_state = problem.initial_state,
      .seq_idx = problem.seq_idx,
      .input_activation = activation_of(problem.input_activation),
      .output_activation = activation_of(problem.output_activation),
      .full_output = problem.full_output,
  };
}

inline ConvForwardParams conv_forward_params(const python::ConvForwardCall& call) {
  const python::ConvResults results = call.out;
  return {
      .conv = conv_params(call.problem, call.dropout, results.stats),
      .out = results.out,
      .lengths_copy = results.lengths,
  };
}

inline ConvBackwardParams conv_backward_params(const python::ConvBackwardCall& call) {
  const python::ConvGradients grads = call.grads;
  return {
      .conv = conv_params(call.problem, call.dropout, call.stats),
      .upstream = call.upstream,
      .grad_x = grads.x,
      .grad_gate = grads.gate,
      .grad_norm_weight = parameter_of(grads.norm_weight),
      .grad_norm_bias = parameter_of(grads.norm_bias),
      .grad_weight = parameter_of(grads.weight),
      .grad_bias = parameter_of(grads.bias),
      .grad_input_gate = grads.input_gate,
      .grad_initial_state = grads.initial_state,
  };
}

}  // namespace fastctc
