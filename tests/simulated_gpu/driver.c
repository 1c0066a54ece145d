// A libcuda.so.1 for Triton's launcher. It takes any module, checks each launch against a GPU's
// limits, and computes nothing. The numbers are those of cuda.h.
#include <stddef.h>
#include <stdint.h>

// Shared with the tests through ctypes. An error that is not zero is what the next calls return.
struct {
  int64_t loads, launches, stream, load_error, launch_error;
} stub;

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
};

enum { kInvalidValue = 1, kOutOfMemory = 2, kNoBinary = 209, kIllegalAddress = 700 };
enum { kMaxThreads = 1024, kMaxShared = 227 << 10 };

int cuLaunchKernelEx(const struct LaunchConfig* config, void* function, void** arguments,
                     void** extra) {
  if (stub.launch_error) return stub.launch_error;
  if (!function || config->grid[0] - 1 >= INT32_MAX || config->grid[1] - 1 >= 65535 ||
      config->grid[2] - 1 >= 65535 || config->block[0] - 1 >= kMaxThreads ||
      config->shared_bytes > kMaxShared) {
    return kInvalidValue;
  }
  ++stub.launches;
  stub.stream = (intptr_t)config->stream;
  return 0;
}

int cuModuleLoadData(void** module, const void* image) {
  if (stub.load_error) return stub.load_error;
  ++stub.loads;
  *module = &stub;
  return 0;
}

int cuGetErrorString(int error, const char** text) {
  *text = error == kOutOfMemory      ? "out of memory"
          : error == kNoBinary       ? "no kernel image is available for execution on the device"
          : error == kIllegalAddress ? "an illegal memory access was encountered"
                                     : "invalid argument";
  return 0;
}

// The rest give one answer, or none.
#define ANSWERS(name, type, answer, ...) \
  int name(type* out, ##__VA_ARGS__) {   \
    *out = (answer);                     \
    return 0;                            \
  }
#define ACCEPTS(name) \
  int name() { return 0; }

ANSWERS(cuCtxGetCurrent, void*, &stub)
ANSWERS(cuCtxGetDevice, int, 0)
ANSWERS(cuCtxGetLimit, size_t, 0)
ANSWERS(cuDeviceGet, int, ordinal, int ordinal)
ANSWERS(cuDeviceGetAttribute, int, kMaxShared)
ANSWERS(cuDeviceGetCount, int, 2)
ANSWERS(cuDevicePrimaryCtxRetain, void*, &stub)
ANSWERS(cuDriverGetVersion, int, 13000)
ANSWERS(cuFuncGetAttribute, int, attribute == 0 ? kMaxThreads : 0, int attribute)
ANSWERS(cuModuleGetFunction, void*, &stub)
ANSWERS(cuPointerGetAttribute, uint64_t, pointer, int attribute, uint64_t pointer)
ACCEPTS(cuCtxSetCurrent)
ACCEPTS(cuCtxSetLimit)
ACCEPTS(cuFuncSetAttribute)
ACCEPTS(cuFuncSetCacheConfig)
ACCEPTS(cuInit)
ACCEPTS(cuModuleUnload)
ACCEPTS(cuStreamIsCapturing)
