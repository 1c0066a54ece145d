// Stands in for CUDA's header of this name, so that a host compiler can build and run the real .cu
// sources. Each thread of a block is a fiber; see scheduler.cpp. Only what fastctc uses is here.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
// A kernel carries its bound as that many warps' worth of leading NOPs, which a launch counts.
#define __launch_bounds__(threads, ...) __attribute__((patchable_function_entry((threads) / 32)))
#define __align__(bytes) __attribute__((aligned(bytes)))
// Right for `extern __shared__`. On a static shared variable, which would silently become private
// to each thread, this is a compile error.
#define __shared__ __attribute__((weak))

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInvalidDeviceFunction = 98,
  cudaErrorInvalidDevice = 101,
  cudaErrorInvalidKernelImage = 200,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorInvalidPtx = 218,
  cudaErrorJitCompilerNotFound = 221,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorJitCompilationDisabled = 223,
  cudaErrorLaunchFailure = 719,
  cudaErrorStreamCaptureUnsupported = 900
};
using cudaStream_t = struct CUstream_st*;
struct cudaFuncAttributes {};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8 };
enum cudaDeviceAttr {
  cudaDevAttrMaxSharedMemoryPerMultiprocessor = 81,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = 97
};

namespace cuda_host {

cudaError_t load(const void* kernel);
size_t& shared_limit(const void* kernel);  // on the current device
struct Call {
  const void *kernel, *params;
  size_t size;
};
cudaError_t run(Call, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t,
                const std::function<void()>& thread);
// These return once every thread of the block, or of the warp, has called from the same line.
void meet_block(int line);
const uint64_t* meet_warp(unsigned mask, uint64_t value, int line);  // gives each lane's value
int lane();

template <class To, class From>
To copy_bits(From from) {
  To to{};
  memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

template <class T>
T from_lane(unsigned mask, T value, int source, int line) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  return copy_bits<T>(meet_warp(mask, copy_bits<uint64_t>(value), line)[source]);
}

}  // namespace cuda_host

cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int device);

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  cuda_host::shared_limit(reinterpret_cast<const void*>(kernel)) = bytes;
  return cuda_host::load(reinterpret_cast<const void*>(kernel));
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel* kernel) {
  return cuda_host::load(reinterpret_cast<const void*>(kernel));
}

template <class Params>
cudaError_t cudaLaunchKernel(void (*kernel)(Params), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  static_assert(sizeof(Params) <= 4096);
  const auto* code = reinterpret_cast<const unsigned char*>(kernel);
  if (const cudaError_t error = cuda_host::load(code)) return error;
  if (shared_bytes > cuda_host::shared_limit(code)) return cudaErrorInvalidConfiguration;
  unsigned warps = 0;
  while (code[warps] == 0x90) ++warps;
  if (warps > 0 && block.x * block.y * block.z > 32 * warps) return cudaErrorInvalidConfiguration;
  return cuda_host::run({code, arguments[0], sizeof(Params)}, grid, block, shared_bytes, stream,
                        [&] { kernel(*static_cast<Params*>(arguments[0])); });
}

inline void __syncthreads(int line = __builtin_LINE()) { cuda_host::meet_block(line); }
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  cuda_host::meet_warp(mask, 0, line);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  return cuda_host::from_lane(mask, value, cuda_host::lane() ^ distance, line);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  const int lane = cuda_host::lane();
  return cuda_host::from_lane(mask, value, lane < distance ? lane : lane - distance, line);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  const uint64_t* votes = cuda_host::meet_warp(mask, vote, line);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __fdividef(float a, float b) { return a * (1 / b); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __float_as_uint(float x) { return cuda_host::copy_bits<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return cuda_host::copy_bits<float>(x); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return unsigned((uint64_t{high} << 32 | low) >> (shift & 31));
}
// As on a GPU, the product is rounded before the power is taken.
#define __expf(x) exp2f((x) * 1.44269504f)
