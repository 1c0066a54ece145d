// Which builds of the vector kernels this processor can run.
#include "cpu/kernels.h"

#include <vector>

namespace fastctc::cpu {

#define FASTCTC_DECLARE(isa)    \
  namespace isa {               \
  extern const Kernels kernels; \
  }
FASTCTC_DECLARE(baseline)
FASTCTC_DECLARE(avx2)
FASTCTC_DECLARE(avx2x16)
FASTCTC_DECLARE(avx512)

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found{&baseline::kernels};
#ifdef FASTCTC_X86
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask for.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(&avx2::kernels);
#ifdef FASTCTC_TEST_BUILDS
  found.push_back(&avx2x16::kernels);
#endif
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512::kernels);
  }
#endif
  return found;
}

const Kernels* supported_kernels(int i) {
  static const auto found = detect();
  return i >= 0 && i < static_cast<int>(found.size()) ? found[i] : nullptr;
}

}  // namespace fastctc::cpu
