// Loops on the OpenMP pool that torch uses too.
#pragma once

#include <cstdint>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace fastctc::cpu::FASTCTC_ISA {

// Calls task(i, thread) for each i < count, handed out in order as threads come free. The team has
// one thread or all of them, since libgomp ends and restarts threads when its size changes.
template <class F>
void parallel_for(int64_t count, [[maybe_unused]] int threads, F task) {
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t i = 0; i < count; ++i) task(i, omp_get_thread_num());
    return;
  }
#endif
  for (int64_t i = 0; i < count; ++i) task(i, 0);
}

}  // namespace fastctc::cpu::FASTCTC_ISA
