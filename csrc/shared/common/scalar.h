// For the few functions that the C++ and CUDA C++ kernels share.
#pragma once

#include <math.h>

// Always inlined, so that the builds for different instruction sets share no copy.
#ifdef __CUDACC__
#define FASTCTC_SCALAR __device__ __forceinline__
#else
#define FASTCTC_SCALAR inline __attribute__((always_inline))
#endif
