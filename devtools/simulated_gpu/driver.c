// A libcuda.so.1 for Triton's launcher. It loads any cubin, checks each launch against a GPU's
// limits, records it, and computes nothing. The numbers are those of cuda.h.
#include <elf.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { kInvalidValue = 1, kOutOfMemory = 2, kNoBinary = 209 };
enum { kInvalidHandle = 400, kIllegalAddress = 700 };
enum { kMaxThreads = 1024, kMaxShared = 227 << 10, kMaxArguments = 128, kMaxBytes = 1024 };

// Shared with the tests through ctypes. An error that is not zero is what the next calls return.
struct {
  int64_t loads, launches, load_error, launch_error;
  // The last launch. The arguments are laid out as the kernel would find them.
  int64_t kernel, grid[3], block[3], shared_bytes, stream, attributes, size;
  unsigned char arguments[kMaxBytes];
} stub;

// A module and its one function. It is never freed, so that a use after unloading shows.
struct Kernel {
  int64_t number;  // of its load, or zero once it is unloaded
  int count, offsets[kMaxArguments], sizes[kMaxArguments];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};

int cuLaunchKernelEx(const struct LaunchConfig* config, const struct Kernel* kernel,
                     void** arguments, void** extra) {
  if (stub.launch_error) return stub.launch_error;
  if (!kernel || !kernel->number) return kInvalidHandle;
  if (config->grid[0] - 1 >= INT32_MAX || config->grid[1] - 1 >= 65535 ||
      config->grid[2] - 1 >= 65535 || config->block[0] - 1 >= kMaxThreads ||
      config->shared_bytes > kMaxShared) {
    return kInvalidValue;
  }
  ++stub.launches;
  stub.kernel = kernel->number;
  for (int i = 0; i < 3; ++i) stub.grid[i] = config->grid[i], stub.block[i] = config->block[i];
  stub.shared_bytes = config->shared_bytes;
  stub.stream = (intptr_t)config->stream;
  stub.attributes = config->attribute_count;
  stub.size = 0;
  memset(stub.arguments, 0, kMaxBytes);
  for (int i = 0; i < kernel->count; ++i) {
    memcpy(stub.arguments + kernel->offsets[i], arguments[i], kernel->sizes[i]);
    stub.size = kernel->offsets[i] + kernel->sizes[i];
  }
  return 0;
}

// A cubin's ".nv.info" sections are lists of records. One kind says where an argument goes.
struct Record {
  uint8_t format, attribute;
  uint16_t length;  // of what follows, if the format is kSized
  uint32_t unused;
  uint16_t ordinal, offset;
  uint32_t flags : 18, size : 14;
};
enum { kInfoSection = SHT_LOPROC, kSized = 4, kArgumentInfo = 0x17 };

int cuModuleLoadData(struct Kernel** module, const char* image) {
  if (stub.load_error) return stub.load_error;
  struct Kernel* kernel = *module = calloc(1, sizeof *kernel);
  const Elf64_Ehdr* header = (const Elf64_Ehdr*)image;
  const Elf64_Shdr* section = (const Elf64_Shdr*)(image + header->e_shoff);
  for (int i = 0; i < header->e_shnum; ++i, ++section) {
    for (size_t at = 0; section->sh_type == kInfoSection && at < section->sh_size;) {
      const struct Record* record = (const struct Record*)(image + section->sh_offset + at);
      at += 4 + (record->format == kSized ? record->length : 0);
      if (record->format != kSized || record->attribute != kArgumentInfo) continue;
      if (record->ordinal >= kMaxArguments || record->offset + record->size > kMaxBytes) {
        return kInvalidValue;
      }
      kernel->offsets[record->ordinal] = record->offset;
      kernel->sizes[record->ordinal] = record->size;
      ++kernel->count;
    }
  }
  kernel->number = ++stub.loads;
  return 0;
}

int cuModuleUnload(struct Kernel* module) {
  module->number = 0;
  return 0;
}

int cuGetErrorString(int error, const char** text) {
  *text = error == kOutOfMemory      ? "out of memory"
          : error == kNoBinary       ? "no kernel image is available for execution on the device"
          : error == kInvalidHandle  ? "invalid resource handle"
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
ANSWERS(cuModuleGetFunction, void*, module, void* module)
ANSWERS(cuPointerGetAttribute, uint64_t, pointer, int attribute, uint64_t pointer)
ACCEPTS(cuCtxSetCurrent)
ACCEPTS(cuCtxSetLimit)
ACCEPTS(cuFuncSetAttribute)
ACCEPTS(cuFuncSetCacheConfig)
ACCEPTS(cuInit)
ACCEPTS(cuStreamIsCapturing)
