// What the C++ and CUDA C++ cross-entropy kernels do once for each token.
//
// With class weights w, their sum W, smoothing e and the label y, a token's loss is
//
//   nll  = lse - z[y]
//   loss = (1 - e) w[y] nll + e / V * sum w (lse - z) + z_loss * lse^2
//
// and its derivative by z[c] is
//
//   ((1 - e) w[y] + e W / V + 2 z_loss * lse) * softmax[c] - e w[c] / V - (1 - e) w[y] (c == y).
//
// With the depth D = sum softmax * (top - z), the entropy is log_sum + D. No term is negative, so a
// confident model's keeps its digits. Its derivative by z[c] is -softmax[c] (z[c] - top + D).
#pragma once

#include "shared/common/scalar.h"
#include "shared/tokens/params.h"

namespace fastctc {

// What a scan of a token's logits finds. F is float, or a vector with a token to each lane.
template <class F>
struct RowSummary {
  F top, log_sum;
  F label, slope;  // z and dz/dx at the label
  F weights;       // W
  F spread;        // sum w (top - z). No term is negative, so none cancels another.
};

// Adds what a rise of the maximum adds to a spread. The first rise, from the lowest float, may be
// infinite.
template <class F>
FASTCTC_SCALAR F raised_spread(F spread, F weights, F rise) {
  return weights != 0 ? spread + weights * rise : spread;
}

// A logit this far below the top has no probability. Gaps end here, or -inf would make 0 * inf.
constexpr float kDeepest = 1e4f;

// What a scan finds for the statistics too.
struct RowExtras {
  float depth, mean;
  int32_t argmax;
};

template <class F>
struct TokenFormulas {
  F loss, dense, smooth, label;  // the last three as in TokenTerms

  // `share` is exp(-log_sum), `softmax` is the label's, and `missing` is that minus 1.
  FASTCTC_SCALAR TokenFormulas(const TokenLossParams& p, const RowSummary<F>& row, F weight, F w,
                               F share, F softmax, F missing) {
    const float each = p.options.smoothing / p.x.width;
    const F hard = (1 - p.options.smoothing) * w, lse = row.top + row.log_sum;
    const F pull = p.options.z_loss * lse;
    F total = hard * ((row.top - row.label) + row.log_sum) + pull * lse, soft = 2 * pull;
    if (p.options.smoothing != 0) {
      total += each * (row.weights * row.log_sum + row.spread);
      soft += each * row.weights;
    }
    loss = weight * total;
    dense = weight * (hard + soft) * share;
    smooth = weight * each;
    label = weight * (hard * missing + soft * softmax - each * w) * row.slope;
  }
};

struct TokenResult {
  float loss, weight;
  int32_t label;
  TokenTerms terms;

  FASTCTC_SCALAR void store(const TokenLossParams& p, int64_t i) const {
    if (p.loss) p.loss[i] = loss;
    if (p.weight) p.weight[i] = weight;
    if (p.labels) p.labels[i] = label, p.terms[i] = terms;
  }
};

struct Token {
  int64_t label;
  float weight;
  bool counts, valid;

  FASTCTC_SCALAR Token(const Tokens& tokens, int64_t classes, int64_t i)
      : label(tokens.target[i]),
        weight(tokens.token_weight ? tokens.token_weight[i] : 1.0f),
        counts(label != tokens.ignore_index && (!tokens.mask || tokens.mask[i]) && weight != 0),
        valid(label >= 0 && label < classes) {}

  FASTCTC_SCALAR float class_weight(const Tokens& tokens) const {
    return tokens.class_weight && valid ? tokens.class_weight[label] : 1.0f;
  }

  // Its share of the total weight, before the class weight.
  FASTCTC_SCALAR float size() const { return counts ? fabsf(weight) : 0.0f; }

  // For a token whose logits are not used: it does not count, or its label is out of range.
  FASTCTC_SCALAR TokenResult skip() const {
    return {counts ? NAN : 0.0f, size(), counts ? 0 : -1, {0.0f, NAN, 0.0f, NAN}};
  }

  FASTCTC_SCALAR TokenResult finish(const TokenLossParams& p, const RowSummary<float>& row) const {
    // expm1 keeps the digits of softmax - 1 for a confident model. It is slow, and below one half
    // the plain difference loses none.
    const float nll = (row.top - row.label) + row.log_sum, w = class_weight(p.tokens);
    const float softmax = expf(-nll), missing = softmax < 0.5f ? softmax - 1 : expm1f(-nll);
    const TokenFormulas<float> f(p, row, weight, w, expf(-row.log_sum), softmax, missing);
    return {f.loss, size() * w, int32_t(label), {row.top, f.dense, f.smooth, f.label}};
  }
};

FASTCTC_SCALAR void skip_stats(const TokenStats& stats, int64_t i, const Token& token) {
  if (!stats.argmax) return;
  stats.log_probs[i] = stats.entropy[i] = token.counts ? NAN : 0.0f;
  stats.logsumexp[i] = stats.mean_logit[i] = token.counts ? NAN : 0.0f;
  stats.argmax[i] = -1;
}

// Stores the statistics if they are wanted. With their upstream gradients, it replaces the terms.
FASTCTC_SCALAR void finish_stats(const TokenLossParams& p, int64_t i, const RowSummary<float>& row,
                                 const RowExtras& more, TokenTerms& terms) {
  const float gap = row.label - row.top, log_prob = gap - row.log_sum;
  if (const TokenStats& stats = p.stats; stats.argmax) {
    stats.log_probs[i] = log_prob, stats.entropy[i] = row.log_sum + more.depth;
    stats.logsumexp[i] = row.top + row.log_sum, stats.mean_logit[i] = more.mean;
    stats.argmax[i] = more.argmax < p.x.width ? more.argmax : 0;
  }
  if (!p.stats_upstream) return;
  const StatsUpstream g = p.stats_upstream[i];
  const float share = expf(-row.log_sum), level = g.logsumexp - g.entropy * more.depth;
  const float soft = expf(log_prob) * (level - g.entropy * fmaxf(gap, -kDeepest));
  terms = {row.top, (level - g.log_prob) * share, -g.entropy * share,
           (soft - g.log_prob * expm1f(log_prob)) * row.slope};
}

// An infinite divisor would turn the loss and the gradients into zeros, so it becomes NaN.
FASTCTC_SCALAR float as_total_weight(double sum) {
  return fabsf(float(sum)) < INFINITY ? float(sum) : NAN;
}

// The factor of a token's gradient: zero where all of it is zero, whatever its logits hold.
FASTCTC_SCALAR float token_factor(const Upstream& from, const float* divided_by, int32_t label,
                                  int64_t i) {
  const float upstream = from.data ? from.data[i * from.stride] : 1.0f;
  const float divisor = divided_by ? *divided_by : 1.0f;
  return label < 0 || upstream == 0 || divisor == 0 ? 0.0f : upstream / divisor;
}

}  // namespace fastctc
