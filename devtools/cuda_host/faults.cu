// Kernels with a deliberate fault, and their sound twin. `faults NAME` launches one on two warps,
// then prints "right", "wrong" or the launch's error.
#include <cstdio>
#include <string>
#include <vector>

#include "cuda/common/device.cuh"
#include "cuda/common/launch.cuh"

using namespace fastctc::cuda;

struct Params {
  float* out;
  const std::string* fault;
};

// Each thread gives its number to the one in the other warp, or to the lane before it.
__global__ void pass_kernel(const Params p) {
  const std::string& fault = *p.fault;
  const unsigned i = threadIdx.x;
  float* numbers = shared<float>();
  if (fault != "unwritten shared memory" || i != 0) numbers[i] = i;
  if (fault == "write past shared memory") numbers[i + 1] = i + 1;
  if (fault == "exit before a barrier" && i >= kWarp) return;
  if (fault == "shuffle by half a warp" && i % 2) __shfl_xor_sync(kAllLanes, i, 1);

  unsigned source = i ^ kWarp;
  if (fault == "no barrier before reading a lower warp") {
    source = i % kWarp;
  } else if (fault == "no barrier before reading a higher lane") {
    source = i | 1;
  } else {
    __syncthreads();
  }
  if (fault == "read past shared memory") source += 1;
  p.out[i] = numbers[source] - source;
  if (fault == "write past global memory") p.out[i + 1] = 0;
  if (fault == "write past a piece of scratch") *(p.out + i - 1) = 0;
  if (fault == "misaligned pack" && i == 0) *reinterpret_cast<uint4*>(p.out + 1) = {};
}

__global__ void __launch_bounds__(kWarp) one_warp_kernel(Params) {}

void fastctc::cuda::admit(int, const char*, const void*, bool) {}

int main(int, char** arguments) {
  const std::string fault = arguments[1];
  Shape shape{1, 2 * kWarp, 2 * kWarp * sizeof(float)};
  if (fault == "too many threads") shape.threads = 1025;
  if (fault == "too many blocks") shape.blocks = int64_t{1} << 32;
  if (fault == "too much shared memory") shape.shared_bytes = (48 << 10) + 1;

  std::vector<float> plain(2 * kWarp), scratch(1024);
  fastctc::Arena arena{reinterpret_cast<uintptr_t>(scratch.data())};
  arena.take<float>(2 * kWarp);
  float* out =
      fault == "write past a piece of scratch" ? arena.take<float>(2 * kWarp) : plain.data();
  try {
    const auto kernel = fault == "past the kernel's launch bounds" ? one_warp_kernel : pass_kernel;
    launch("test", kernel, shape, {0, nullptr}, Params{out, &fault});
  } catch (const std::runtime_error& error) {
    return puts(error.what()) < 0;
  }
  bool right = true;
  for (int i = 0; i < 2 * kWarp; ++i) right &= out[i] == 0;
  puts(right ? "right" : "wrong");
}
