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
#pragma once

#include <math.h>

#include "head_params.h"

// Always inlined, so that the builds for different instruction sets share no copy.
#ifdef __CUDACC__
#define FASTCTC_SCALAR __device__ __forceinline__
#else
#define FASTCTC_SCALAR inline __attribute__((always_inline))
#endif

namespace fastctc {

// What a pass over a token's logits finds.
struct TokenRow {
  float top, log_sum;
  float label, slope;  // z and dz/dx at the label
  float weights;       // W
  float spread;        // sum w (z - origin(label))
};

struct Token {
  int64_t index, label;
  float weight;
  bool counts, valid;

  FASTCTC_SCALAR Token(const TokenLossParams& p, int64_t i)
      : index(i),
        label(p.target[i]),
        weight(p.token_weight ? p.token_weight[i] : 1.0f),
        counts(label != p.ignore_index && (!p.mask || p.mask[i]) && weight != 0),
        valid(label >= 0 && label < p.x.width) {}

  // Smoothing sums logits relative to the label's, so that an offset common to all costs no digits.
  static FASTCTC_SCALAR float origin(float label) { return fabsf(label) < INFINITY ? label : 0.0f; }

  // For a token whose logits are not read: it does not count, or its label is out of range.
  FASTCTC_SCALAR void skip(const TokenLossParams& p) const {
    p.loss[index] = counts ? NAN : 0.0f;
    p.weight[index] = counts ? weight : 0.0f;
    p.labels[index] = counts ? 0 : -1;
    p.terms[index] = {0.0f, NAN, 0.0f, NAN};
  }

  FASTCTC_SCALAR void finish(const TokenLossParams& p, const TokenRow& row) const {
    const float w = p.class_weight ? p.class_weight[label] : 1.0f;
    const float hard = (1 - p.options.smoothing) * w, each = p.options.smoothing / p.x.width;
    const float nll = (row.top - row.label) + row.log_sum, lse = row.top + row.log_sum;
    const float pull = p.options.z_loss * lse;
    float loss = hard * nll + pull * lse, soft = 2 * pull;
    if (p.options.smoothing != 0) {
      loss += each * (row.weights * ((row.top - origin(row.label)) + row.log_sum) - row.spread);
      soft += each * row.weights;
    }
    p.loss[index] = weight * loss;
    p.weight[index] = weight * w;
    p.labels[index] = int32_t(label);
    // expm1 keeps the digits of softmax - 1 for a confident model. It is slow, and below one half
    // the plain difference loses none.
    const float softmax = expf(-nll), missing = softmax < 0.5f ? softmax - 1 : expm1f(-nll);
    const float at_label = hard * missing + soft * softmax - each * w;
    p.terms[index] = {row.top, weight * (hard + soft) * expf(-row.log_sum), weight * each,
                      weight * at_label * row.slope};
  }
};

// The factor of a token's gradient: zero where all of it is zero, whatever its logits hold.
FASTCTC_SCALAR float token_factor(const TokenGradientParams& p, int64_t i) {
  const float upstream = p.upstream[i * p.upstream_stride], divisor = p.divisor ? *p.divisor : 1.0f;
  return p.labels[i] < 0 || upstream == 0 || divisor == 0 ? 0.0f : upstream / divisor;
}

// How much the classes outside a frame's label columns add to its log-sum-exp. A frame whose labels
// are all impossible has made its loss infinite already.
FASTCTC_SCALAR float excess_over_labels(float top, float log_sum, const float* label_stats) {
  return label_stats[1] == -INFINITY ? 0.0f : (top - label_stats[0]) + (log_sum - label_stats[1]);
}

}  // namespace fastctc
