// Cross-entropy on the rows primitive; token.h has the derivation.
//
// Each kernel reads an element from memory once, and the gradient writes it once. Plain logits cost
// one exponential in each. A softcap adds another and a division, and smoothing two operations.
#include "cpu/isa.h"
#include "cpu/rows.h"
#include "token.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

struct Logit {
  Floats z, slope;  // dz/dx
};

// Adding zero rounds a product at once. Fused into the later z - top, it would miss top itself.
FASTCTC_INLINE Logit transform(const TokenOptions& o, Floats x) {
  if (o.softcap == 0) return {x * o.scale + 0.0f, splat(o.scale)};
  const Floats t = tanh(x * (o.scale / o.softcap));
  return {t * o.softcap + 0.0f, (1 - t * t) * o.scale};
}

FASTCTC_INLINE bool is_plain(const TokenOptions& o) { return o.scale == 1 && o.softcap == 0; }

// Transforms a block at a time into L1, and takes the sums for smoothing on the way.
template <class Format>
FASTCTC_INLINE RunningSum sum_transformed(const TokenLossParams& p, const Row<Format> x,
                                          TokenRow& row) {
  const TokenOptions options = p.options;
  const Row<Float32> class_weight(p.class_weight, x.width);
  const bool weighted = p.class_weight && options.smoothing != 0;
  const float origin = Token::origin(row.label);
  RunningSum sum;
  double spread = 0, weights = 0;
  for (int64_t start = 0; start < x.width; start += kBlock) {
    const int64_t count = min(kBlock, x.width - start);
    alignas(64) float block[kBlock];
    Floats spreads{}, ws{};
    for (int64_t v = 0; v < count; v += kLanes) {
      prefetch_ahead(x, start + v);
      const Ints exists = lane_index() < int(count - v);
      const Floats z = transform(options, x.read_some(start + v)).z;
      const Floats w = weighted ? class_weight.read_some(start + v) : splat(1.0f);
      spreads += exists ? w * (z - origin) : Floats{};
      ws += exists ? w : Floats{};
      store(block + v, exists ? z : splat(-kInf));
    }
    spread += fold_sum(spreads);
    weights += fold_sum(ws);
    sum.add(Row<Float32>(block, kBlock), 0, round_up(count, kLanes), nullptr);
  }
  row.spread = float(spread);
  row.weights = float(weights);
  return sum;
}

template <class Format>
FASTCTC_INLINE void token_row(const TokenLossParams& p, const Token& token, const Row<Format> x) {
  const Logit label = transform(p.options, x.pick(1, [&](int) { return token.label; }));
  TokenRow row{0, 0, label.z[0], label.slope[0], 0, 0};
  const bool plain = is_plain(p.options) && p.options.smoothing == 0;
  const RunningSum sum = plain ? sum_exp(x) : sum_transformed(p, x, row);
  row.top = sum.top;
  row.log_sum = sum.log_sum();
  token.finish(p, row);
}

template <class Format>
FASTCTC_INLINE void gradient_row(const TokenGradientParams& p, int64_t b, int64_t t) {
  const Row<Format> x(p.x, b, t), grad(p.grad, b, t);
  const int64_t i = b * p.x.time + t;
  const float g = token_factor(p, i);
  if (g == 0) return clear_row(grad);
  const TokenOptions options = p.options;
  const TokenTerms terms = p.terms[i];
  const float top = terms.top, dense = g * terms.dense, smooth = g * terms.smooth;
  const auto general = [=](Floats v, Floats w) {
    const Logit logit = transform(options, v);
    return (exp(logit.z - top) * dense - smooth * w) * logit.slope;
  };
  if (p.class_weight) {
    map_row(grad, general, x, Row<Float32>(p.class_weight, x.width));
  } else if (is_plain(options)) {
    map_row(grad, [=](Floats v) { return exp(v - top) * dense - smooth; }, x);
  } else {
    map_row(grad, [=](Floats v) { return general(v, splat(1.0f)); }, x);
  }
  grad.place(1, [&](int) { return p.labels[i]; }, splat(g * terms.label));
}

}  // namespace

bool token_loss(const TokenLossParams& p, int threads) {
  bool all_valid = true;
  with_format(p.x.dtype, [&](auto format) {
    for_each_row(p.x, threads, [&](int64_t b, int64_t t) {
      const Token token(p, b * p.x.time + t);
      if (token.counts && token.valid) return token_row(p, token, Row<decltype(format)>(p.x, b, t));
      if (token.counts) __atomic_store_n(&all_valid, false, __ATOMIC_RELAXED);
      token.skip(p);
    });
  });
  return all_valid;
}

void token_gradient(const TokenGradientParams& p, int threads) {
  if (p.grad.data != p.x.data) ask_for_huge_pages(p.grad);
  with_format(p.x.dtype, [&](auto format) {
    for_each_row(p.grad, threads,
                 [&](int64_t b, int64_t t) { gradient_row<decltype(format)>(p, b, t); });
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
