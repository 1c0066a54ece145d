// A fused head's small steps around its products, each of which would be several ops of torch's.
#include <numeric>
#include <vector>

#include "cpu/kernels.h"
#include "token.h"

namespace fastctc::cpu {

int64_t count_tokens(const CountTokensParams& p) {
  double total = 0;
  int64_t live = 0;
  bool all_valid = true;
  for (int64_t i = 0; i < p.count; ++i) {
    const Token token(p.tokens, p.classes, i);
    p.live[i] = token.counts;
    if (!token.counts) continue;
    ++live;
    total += token.size() * token.class_weight(p.tokens);
    all_valid &= token.valid;
  }
  if (p.total_weight) *p.total_weight = as_total_weight(total);
  return all_valid ? live : -1;
}

void total(const TotalParams& p) {
  const double divisor = p.divisor ? *p.divisor : 1;
  *p.total = divisor == 0 ? 0 : float(std::accumulate(p.losses, p.losses + p.count, 0.0) / divisor);
}

bool label_columns(const CtcForwardParams& p, const LabelColumnsParams& out) {
  const int64_t batch = p.x.batch, width = p.max_columns;
  std::vector<int32_t> frames(batch), sizes(batch), places(batch * (p.longest + 1));
  const bool valid =
      ctc_labels(p, {frames.data(), sizes.data(), p.columns, places.data(), width, p.longest});
  for (int64_t b = 0; b < batch; ++b) {
    out.sizes[b] = sizes[b];
    for (int64_t i = 0; i < p.longest; ++i) {
      out.targets[b * p.longest + i] = places[b * (p.longest + 1) + i + 1];
    }
  }
  for (int64_t i = 0; i < batch * width; ++i) {
    out.offsets[i] = p.columns[i] < 0 ? -INFINITY : out.bias ? out.bias[p.columns[i]] : 0.0f;
  }
  return valid;
}

}  // namespace fastctc::cpu
