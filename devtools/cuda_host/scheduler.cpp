// Runs a grid on the calling thread, as unevenly as a GPU may: a thread runs until it has to wait,
// and a warp runs to the block's next barrier before another warp starts. With
// CUDA_HOST_ORDER=reverse, blocks, warps and lanes take their turns from the last. A missing
// barrier therefore gives a stale read in one of the two orders.
//
// Shared memory starts each block full of NaN (in reverse, of 3e38). A launch fails if it is past
// the limits of a GPU, writes past its shared memory, or has threads that wait in different places.
#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "cuda_runtime.h"
#include "fiber.h"

constexpr int kWarp = 32, kMaxThreads = 1024, kDevices = 2;
constexpr size_t kUsualShared = 48 << 10, kMaxShared = 227 << 10, kGuard = 1024;  // an H100's

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(16) unsigned char fastctc_shared[kMaxShared + kGuard];

// What the tests read through ctypes: the launches so far, and those on the queue that they expect.
extern "C" {
__attribute__((visibility("default"))) struct {
  int64_t launches, launches_on_queue, device, stream;
} cuda_host_log;
// What they write: the error for a kernel that is not loaded yet, and whether to unload them all.
__attribute__((visibility("default"))) int64_t cuda_host_load_error, cuda_host_unload;
// The shared memory that the device says a block can have.
__attribute__((visibility("default"))) int64_t cuda_host_block_shared = kMaxShared;
// And a function that is given each valid launch, which then does not run here.
__attribute__((visibility("default"))) void (*cuda_host_taker)(const void* kernel, const dim3* grid,
                                                               const dim3* block, size_t shared,
                                                               const void* params, size_t size);
}

namespace cuda_host {
namespace {

enum class Place { start, warp, block, end };

struct Thread {
  Place place;
  int line;
  uint64_t offered;
  dim3 index;
};

Fiber fibers[kMaxThreads];
Thread threads[kMaxThreads];
uint64_t exchanged[kWarp];
int running;
bool reversed;
const std::function<void()>* kernel;
const char* failure;
thread_local int device;
thread_local std::string message;

int turn(int64_t i, int64_t count) { return reversed ? count - 1 - i : i; }

void wait_at(Place place, int line) {
  threads[running].place = place;
  threads[running].line = line;
  fibers[running].yield();
}

void thread_main() {
  (*kernel)();
  wait_at(Place::end, 0);
}

bool all_together(int first, int count) {
  return std::all_of(threads + first, threads + first + count, [&](const Thread& thread) {
    return thread.place == threads[first].place && thread.line == threads[first].line;
  });
}

// Up to the block's next barrier, or the end.
void run_warp(int first, int count) {
  while (!failure) {
    for (int i = 0; i < count; ++i) {
      running = first + turn(i, count);
      threadIdx = threads[running].index;
      fibers[running].resume();
    }
    if (!all_together(first, count)) failure = "the lanes of a warp wait in different places";
    if (threads[first].place != Place::warp) return;
    if (count < kWarp) failure = "a warp operation names lanes that do not exist";
    for (int lane = 0; lane < count; ++lane) exchanged[lane] = threads[first + lane].offered;
  }
}

void run_block(int count, size_t shared_bytes) {
  const unsigned char poison = reversed ? 0x7f : 0xff;
  unsigned char* guard = fastctc_shared + shared_bytes;
  memset(fastctc_shared, poison, shared_bytes + kGuard);
  ASAN_POISON_MEMORY_REGION(guard, sizeof fastctc_shared - shared_bytes);
  for (int i = 0; i < count; ++i) {
    const dim3 index(i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y);
    threads[i] = {Place::start, 0, 0, index};
    fibers[i].reset(thread_main);
  }
  const int warps = (count + kWarp - 1) / kWarp;
  while (!failure && threads[0].place != Place::end) {
    for (int i = 0; i < warps; ++i) {
      const int first = turn(i, warps) * kWarp;
      run_warp(first, std::min(kWarp, count - first));
    }
    if (!failure && !all_together(0, count)) failure = "a barrier is not reached by all threads";
  }
  ASAN_UNPOISON_MEMORY_REGION(guard, sizeof fastctc_shared - shared_bytes);
  if (std::count(guard, guard + kGuard, poison) != kGuard) failure = "a write past shared memory";
}

bool within(dim3 size, dim3 limit) {
  return size.x - 1 < limit.x && size.y - 1 < limit.y && size.z - 1 < limit.z;  // 0 wraps
}

}  // namespace

int lane() { return running % kWarp; }

void meet_block(int line) { wait_at(Place::block, line); }

const uint64_t* meet_warp(unsigned mask, uint64_t value, int line) {
  if (mask != ~0u) failure = "only operations of whole warps are emulated";
  threads[running].offered = value;
  wait_at(Place::warp, line);
  return exchanged;
}

cudaError_t load(const void* code) {
  static std::mutex one_at_a_time;
  static std::set<std::pair<int, const void*>> loaded;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  if (cuda_host_unload) loaded.clear(), cuda_host_unload = 0;
  if (!cuda_host_load_error) loaded.emplace(device, code);
  return loaded.count({device, code}) ? cudaSuccess : cudaError_t(cuda_host_load_error);
}

size_t& shared_limit(const void* code) {
  static std::mutex one_at_a_time;
  static std::map<std::pair<int, const void*>, size_t> limits;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  return limits.try_emplace({device, code}, kUsualShared).first->second;
}

cudaError_t run(Call call, dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                const std::function<void()>& thread) {
  if (!within(grid, {INT32_MAX, 65535, 65535}) || !within(block, {1024, 1024, 64}) ||
      block.x * block.y * block.z > kMaxThreads || shared_bytes > kMaxShared) {
    return cudaErrorInvalidConfiguration;
  }
  static std::mutex one_grid;
  const std::lock_guard<std::mutex> lock(one_grid);
  ++cuda_host_log.launches;
  cuda_host_log.launches_on_queue +=
      device == cuda_host_log.device && reinterpret_cast<int64_t>(stream) == cuda_host_log.stream;

  if (cuda_host_taker) {
    cuda_host_taker(call.kernel, &grid, &block, shared_bytes, call.params, call.size);
    return cudaSuccess;
  }
  const char* order = getenv("CUDA_HOST_ORDER");
  reversed = order && order == std::string("reverse");
  kernel = &thread, failure = nullptr, gridDim = grid, blockDim = block;
  for (unsigned z = 0; z < grid.z; ++z) {
    for (unsigned y = 0; y < grid.y; ++y) {
      for (unsigned x = 0; x < grid.x && !failure; ++x) {
        blockIdx = dim3(turn(x, grid.x), turn(y, grid.y), turn(z, grid.z));
        run_block(block.x * block.y * block.z, shared_bytes);
      }
    }
  }
  if (!failure) return cudaSuccess;
  message = failure;
  return cudaErrorLaunchFailure;
}

}  // namespace cuda_host

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
  cuda_host::device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const bool of_block = attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin;
  *value = cuda_host_block_shared + (of_block ? 0 : 1024);
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInvalidConfiguration) return "invalid configuration argument";
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorNoKernelImageForDevice) return "no kernel image is available";
  if (error == cudaErrorStreamCaptureUnsupported) return "not permitted when stream is capturing";
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : cuda_host::message.c_str();
}
