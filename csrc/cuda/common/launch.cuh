// Starting kernels, and the launchers that the forward pass is made of.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"
#include "shared/common/arena.h"

namespace fastctc::cuda {

inline bool is_unloadable(cudaError_t status) {
  return status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidKernelImage ||
         status == cudaErrorInvalidDeviceFunction || status == cudaErrorInvalidPtx ||
         status == cudaErrorUnsupportedPtxVersion || status == cudaErrorJitCompilerNotFound ||
         status == cudaErrorJitCompilationDisabled;
}

inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that it does not surface again in a later call
  const std::string message =
      std::string("CUDA error in fastctc's ") + what + ": " + cudaGetErrorString(status);
  if (is_unloadable(status)) throw LoadError(message);
  throw std::runtime_error(message);
}

// CUDA loads a kernel when it is first launched, or asked about.
template <class Params>
void load(const char* name, void (*kernel)(Params)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), name);
}

// The runtime is linked statically, so it has to be told the device even where torch has set it.
inline void use_device(int device) { check(cudaSetDevice(device), "choice of device"); }

// The shared memory that each of `blocks` blocks on one SM can have. CUDA keeps 1 KiB for each.
inline int shared_room(int device, int blocks) {
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
        "question about shared memory");
  return bytes / blocks - 1024;
}

// A launch with more than 48 KiB needs this first.
template <class Params>
void allow_shared(const char* name, void (*kernel)(Params), int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), name);
}

struct Shape {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

// With no blocks, the kernel is only loaded.
template <class Params>
void launch(const char* name, void (*kernel)(Params), Shape shape, Queue queue, Params params) {
  admit(queue.device, name, reinterpret_cast<const void*>(kernel), shape.blocks > 0);
  if (shape.blocks == 0) return load(name, kernel);
  if (shape.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, name);
  void* arguments[] = {&params};
  check(cudaLaunchKernel(kernel, dim3(shape.blocks), dim3(shape.threads), arguments,
                         shape.shared_bytes, static_cast<cudaStream_t>(queue.stream)),
        name);
}

struct Cell;
struct Slot;

struct LatticeScratch {
  int64_t slots;       // of the longest target that can be aligned
  int span, segments;  // S and K
  double* offsets;     // (B, T): the log-probability that a frame's emissions are relative to
  Cell* emissions;     // (windows, B, S, U)
  Slot* states;        // (windows, B, S, sides, slots)
  Cell* edges;         // (windows, B, sides, S): a tile's last label before each step
  Slot* checkpoints;   // (B, sides, K / 2 + 1, slots)

  LatticeScratch(const CtcLatticeParams&, int segment_frames, Arena&);
};

void row_stats(const RowStatsParams&, Queue);
// With a posterior, this also makes the reduction.
void ctc_lattice(const CtcForwardParams&, const CtcLatticeParams&, const LatticeScratch&, Queue);
void ctc_reduce(const CtcForwardParams&, const CtcLatticeParams&, Queue);

}  // namespace fastctc::cuda
