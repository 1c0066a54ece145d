// Hands out pieces of one scratch allocation. Starting from address 0, it measures that allocation.
#pragma once

#include <cstdint>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace fastctc {

struct Arena {
  static constexpr uintptr_t kAlignment = 128;  // of the pieces, relative to the start
  uintptr_t start, used = 0;

  // Always inlined, so that the builds for different instruction sets share no copy of it.
  template <class T>
  __attribute__((always_inline)) T* take(int64_t count) {
    const uintptr_t piece = start + used, bytes = count * sizeof(T);
    used += (bytes / kAlignment + 1) * kAlignment;
#ifdef __SANITIZE_ADDRESS__
    // Every piece is followed by a gap, so that AddressSanitizer sees an overrun into the next.
    if (start) ASAN_POISON_MEMORY_REGION((void*)(piece + bytes), start + used - piece - bytes);
#endif
    return reinterpret_cast<T*>(piece);
  }
};

}  // namespace fastctc
