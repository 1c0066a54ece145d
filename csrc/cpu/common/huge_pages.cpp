#include "cpu/kernels.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fastctc::cpu {

void ask_for_huge_pages([[maybe_unused]] const void* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kPage = 2 << 20;
  if (bytes < 2 * kPage) return;
  const auto at = reinterpret_cast<int64_t>(start);
  const int64_t first = (at + kPage - 1) / kPage * kPage, end = (at + bytes) / kPage * kPage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);  // a hint: it may fail
#endif
}

void ask_for_huge_pages(const Rows& dense) {
  const int64_t elements = dense.batch * dense.time * dense.width;
  ask_for_huge_pages(dense.data, elements * (dense.dtype == Dtype::float32 ? 4 : 2));
}

}  // namespace fastctc::cpu
