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

// A length, or more than there is room for if it is out of range.
int64_t concatenated_share(int64_t length, int64_t room) {
  return length >= 0 && length <= room ? length : room + 1;
}

}  // namespace

bool ctc_labels(const CtcForwardParams& p, const CtcColumns& out, int planes) {
  Numbering numbering(out.max_columns);
  // One wrong length moves the concatenated labels of other samples, so it spoils them all.
  const int64_t* lengths = p.target_lengths;
  int64_t total = 0;
  for (int64_t b = 0; b < p.x.batch; ++b) total += concatenated_share(lengths[b], p.target_width);
  const bool adds_up = p.padded || total == p.target_width;

  bool all_valid = adds_up;
  int64_t start = 0;
  for (int64_t b = 0; b < p.x.batch; ++b) {
    const int64_t given = p.input_lengths[b], size = lengths[b];
    const int64_t frames = given >= 0 && given <= p.x.time ? given : p.x.time;
    const bool masked = p.weight && p.weight[b] == 0;
    bool valid = adds_up && frames == given && size >= 0 && size <= p.longest;

    int32_t* columns = out.columns + b * out.max_columns;
    int32_t* places = out.places + b * planes * (out.longest + 1);
    std::fill_n(columns, out.max_columns, -1);
    numbering.reset(columns);
    places[0] = numbering.number(int32_t(p.blank));
    for (int64_t i = 0; valid && !masked && i < size; ++i) {
      const int64_t label = p.targets[start + i];
      valid = label >= 0 && label < p.x.width;
      if (valid && size <= frames) places[i + 1] = numbering.number(int32_t(label));
    }
    out.frames[b] = masked ? 0 : int32_t(frames);
    out.sizes[b] = masked ? 0 : valid ? int32_t(size) : -1;
    all_valid &= valid;
    start += p.padded ? p.target_width : concatenated_share(size, p.target_width);
  }
  return all_valid;
}

}  // namespace fastctc::cpu
