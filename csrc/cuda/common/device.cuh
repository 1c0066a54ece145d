// Device helpers: element formats, shared memory, and reductions in a fixed order.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>

#include "shared/common/params.h"

// All shared memory is dynamic, so that the tests' host run can poison and bound it.
extern __shared__ __align__(16) unsigned char fastctc_shared[];

namespace fastctc::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

template <class T>
__device__ __forceinline__ T* shared() {
  return reinterpret_cast<T*>(fastctc_shared);
}

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
__host__ __device__ constexpr T clamp(T x, T low, T high) {
  return x < low ? low : x > high ? high : x;
}

__device__ __forceinline__ float widen(float x) { return x; }
__device__ __forceinline__ float widen(__half x) { return __half2float(x); }
__device__ __forceinline__ float widen(__nv_bfloat16 x) { return __bfloat162float(x); }
__device__ __forceinline__ void assign(float& to, float x) { to = x; }
__device__ __forceinline__ void assign(__half& to, float x) { to = __float2half_rn(x); }
__device__ __forceinline__ void assign(__nv_bfloat16& to, float x) { to = __float2bfloat16_rn(x); }

// Calls f with an element of that dtype.
template <class F>
void with_element(Dtype dtype, F f) {
  if (dtype == Dtype::bfloat16) return f(__nv_bfloat16{});
  if (dtype == Dtype::float16) return f(__half{});
  return f(float{});
}

template <class T>
__device__ __forceinline__ T* row_at(const Rows& rows, int64_t b, int64_t t) {
  return static_cast<T*>(rows.data) + b * rows.stride_b + t * rows.stride_t;
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Both reductions give every thread the result.
template <class T, class F>
__device__ __forceinline__ T warp_reduce(T value, F combine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Uses the first kReduceBytes of shared memory, and is a barrier.
constexpr size_t kReduceBytes = kWarp * sizeof(double);
template <class T, class F>
__device__ __forceinline__ T block_reduce(T value, F combine) {
  T* partial = shared<T>();
  value = warp_reduce(value, combine);
  if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = partial[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, partial[warp]);
  __syncthreads();
  return value;
}

}  // namespace fastctc::cuda
