// A gradient formed in the forward pass, times the upstream gradient: one read and one write.
#include "cpu/common/rows.h"
#include "cpu/instruction_set.h"

namespace fastctc::cpu::FASTCTC_ISA {

void rescale(const RescaleParams& p, int threads) {
  constexpr int64_t kPiece = 1 << 18;
  const float factor = *p.factor;
  if (p.to == p.from && factor == 1) return;
  with_format(p.from_dtype, [&](auto from_format) {
    with_format(p.to_dtype, [&](auto to_format) {
      using From = Row<decltype(from_format)>;
      using To = Row<decltype(to_format)>;
      if (p.to != p.from) ask_for_huge_pages(p.to, p.count * sizeof(typename To::Element));
      parallel_for(ceil_div(p.count, kPiece), threads, [&](int64_t task, int) {
        const int64_t start = task * kPiece, count = min(kPiece, p.count - start);
        const From from(static_cast<const typename From::Element*>(p.from) + start, count);
        const To to(static_cast<typename To::Element*>(p.to) + start, count);
        if (factor == 0) return clear_row(to);
        map_row(to, [factor](Floats v) { return v * factor; }, from);
      });
    });
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
