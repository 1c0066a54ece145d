// The parameters of cross-entropy's kernels, from Python's values.
#pragma once

#include "bindings/fields.h"
#include "shared/tokens/params.h"

namespace fastctc {
namespace python {

// In fastctc/_primitives/tokens.py.
struct Tokens {
  FASTCTC_FIELDS(target, mask, token_weight, weight);
};
struct TokenOptions {
  FASTCTC_FIELDS(scale, softcap, smoothing, z_loss);
};
struct TokenStats {
  FASTCTC_FIELDS(log_probs, entropy, argmax, logsumexp, mean_logit);
};
struct TokenProblem {
  FASTCTC_FIELDS(x, tokens, ignore_index, options, stats, stats_upstream);
};
struct TokenResults {
  FASTCTC_FIELDS(loss, weight, labels, terms);
};
struct TokenGradient {
  FASTCTC_FIELDS(x, grad, labels, terms, class_weight, upstream, divisor, options, of_stats);
};
struct TokenChunk {
  FASTCTC_FIELDS(problem, losses, with_gradient, upstream, divisor);
};

// In fastctc/backends/native.py.
struct TokenLossCall {
  FASTCTC_FIELDS(problem, out);
};

}  // namespace python

inline Tokens tokens_of(const python::Tokens& tokens, int64_t ignore_index) {
  return {
      .target = tokens.target,
      .mask = tokens.mask,
      .token_weight = tokens.token_weight,
      .class_weight = tokens.weight,
      .ignore_index = ignore_index,
  };
}

inline TokenOptions token_options_of(const python::TokenOptions& options) {
  return {
      .scale = options.scale,
      .softcap = options.softcap,
      .smoothing = options.smoothing,
      .z_loss = options.z_loss,
  };
}

inline TokenStats token_stats_of(const python::TokenStats& stats) {
  return {
      .log_probs = stats.log_probs,
      .entropy = stats.entropy,
      .argmax = stats.argmax,
      .logsumexp = stats.logsumexp,
      .mean_logit = stats.mean_logit,
  };
}

// The caller adds the results that it wants.
inline TokenLossParams token_problem_params(const python::TokenProblem& problem) {
  return {
      .x = problem.x,
      .tokens = tokens_of(problem.tokens, problem.ignore_index),
      .options = token_options_of(problem.options),
      .loss = nullptr,
      .weight = nullptr,
      .labels = nullptr,
      .terms = nullptr,
      .stats = problem.stats.is_none() ? TokenStats{} : token_stats_of(problem.stats),
      .stats_upstream = problem.stats_upstream,
  };
}

inline TokenLossParams token_loss_params(const python::TokenLossCall& call) {
  const python::TokenResults out = call.out;
  TokenLossParams params = token_problem_params(call.problem);
  params.loss = out.loss;
  params.weight = out.weight;
  params.labels = out.labels;
  params.terms = out.terms;
  return params;
}

inline TokenGradientParams token_gradient_params(const python::TokenGradient& problem) {
  return {
      .x = problem.x,
      .grad = problem.grad,
      .labels = problem.labels,
      .terms = problem.terms,
      .class_weight = problem.class_weight,
      .upstream = problem.upstream,
      .divisor = problem.divisor,
      .options = token_options_of(problem.options),
      .of_stats = problem.of_stats,
  };
}

}  // namespace fastctc
