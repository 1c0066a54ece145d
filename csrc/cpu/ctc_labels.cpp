// Finds each sample's distinct label columns, in O(L) time and memory whatever the vocabulary.
#include <algorithm>
#include <vector>

#include "cpu/kernels.h"

namespace fastctc::cpu {
namespace {

// Numbers labels in their order of appearance, through an open-addressing hash table.
class Numbering {
 public:
  explicit Numbering(int64_t capacity) {
    while ((int64_t{1} << bits_) < 2 * capacity) ++bits_;
    table_.resize(size_t{1} << bits_);
  }

  void reset(int32_t* columns) {
    std::fill(table_.begin(), table_.end(), -1);
    columns_ = columns;
    count_ = 0;
  }

  int32_t number(int32_t label) {
    uint32_t at = uint32_t(label) * 0x9e3779b1u >> (32 - bits_);
    while (table_[at] >= 0 && columns_[table_[at]] != label) at = (at + 1) & (table_.size() - 1);
    if (table_[at] < 0) {
      table_[at] = count_;
      columns_[count_++] = label;
    }
    return table_[at];
  }

 private:
  int bits_ = 1;
  std::vector<int32_t> table_;
  int32_t* columns_ = nullptr;
  int32_t count_ = 0;
};

}  // namespace

bool ctc_labels(const CtcForwardParams& p, const CtcLabels& out) {
  Numbering numbering(out.max_columns);
  int64_t consumed = 0;
  bool all_valid = true;
  for (int64_t b = 0; b < p.x.batch; ++b) {
    const int64_t frames = p.input_lengths[b], size = p.target_lengths[b];
    const int64_t start = p.padded ? 0 : consumed;
    consumed += std::clamp<int64_t>(size, 0, p.target_width);
    const bool masked = p.weight && p.weight[b] == 0;
    bool valid = frames >= 0 && frames <= p.x.time && size >= 0 && size <= out.longest &&
                 start + size <= p.target_width;

    int32_t* columns = out.columns + b * out.max_columns;
    int32_t* places = out.places + b * (out.longest + 1);
    std::fill_n(columns, out.max_columns, -1);
    numbering.reset(columns);
    places[0] = numbering.number(int32_t(p.blank));
    for (int64_t i = 0; valid && !masked && i < size; ++i) {
      const int64_t label = p.targets[(p.padded ? b * p.target_width : start) + i];
      valid = label >= 0 && label < p.x.width;
      if (valid) places[i + 1] = numbering.number(int32_t(label));
    }
    out.frames[b] = masked ? 0 : int32_t(std::clamp<int64_t>(frames, 0, p.x.time));
    out.sizes[b] = masked ? 0 : valid ? int32_t(size) : -1;
    all_valid &= valid;
  }
  return all_valid && (p.padded || consumed == p.target_width);
}

}  // namespace fastctc::cpu
