// The tokens' count and total weight, and the sum of their losses. For a fused head, each of these
// would be several ops of torch's.
#include <numeric>

#include "cpu/kernels.h"
#include "shared/tokens/arithmetic.h"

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

}  // namespace fastctc::cpu
