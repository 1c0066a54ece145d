// A fused CTC head's label columns and their offsets, which would be several ops of torch's.
#include <cmath>
#include <vector>

#include "cpu/kernels.h"

namespace fastctc::cpu {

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
