// The stats of the convolution's layer norm, which conv.cuh defines. A warp takes a frame, and
// reads each element once however wide that is.
#include "cuda/conv.cuh"
#include "cuda/conv_math.cuh"

namespace fastctc::cuda {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarp;
constexpr int kSpan = kWarp * kChannels;  // the channels of one load by a warp
constexpr int kInFlight = 4;

// Of values less `origin`. Measured from its first value, a constant frame has an exact mean and a
// variance of zero.
struct Moments {
  float origin, count = 0, mean = 0, squares = 0;

  // The first `size` are centred on their own mean, and then merged.
  template <int Count>
  __device__ __forceinline__ void add(float (&v)[Count], int size) {
    float centre = v[0] -= origin;
#pragma unroll
    for (int j = 1; j < Count; ++j) {
      if (j < size) centre += v[j] -= origin;
    }
    centre *= 1.0f / size;
#pragma unroll
    for (int j = 0; j < Count; ++j) {
      if (j < size) squares += (v[j] - centre) * (v[j] - centre);
    }
    const float gap = centre - mean, step = gap * size * rows::reciprocal_flushed(count + size);
    squares += gap * step * count;
    mean += step;
    count += size;
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) norm_stats_kernel(const ConvParams p) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp, width = p.x.width;
  const int64_t b = row / p.x.time, t = row - b * p.x.time;
  if (b >= p.x.batch || !Sample(p, b).counts(t)) return;
  T* frame = row_at<T>(p.x, b, t);
  float origin[] = {read({frame, p.x.dtype}, 0, true)};
  activate(p.activation, origin);

  Moments moments{origin[0]};
  int64_t c = threadIdx.x % kWarp * kChannels;
  if (p.x.stride_v == 1 && reinterpret_cast<uintptr_t>(frame) % sizeof(uint4) == 0) {
    for (; c + (kInFlight - 1) * kSpan + kChannels <= width; c += kInFlight * kSpan) {
      Pack<T> packs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) packs[i] = Pack<T>::whole(frame + c + i * kSpan);
      float v[kInFlight * kChannels];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        Values values;
        packs[i].unpack(p.x.dtype, values);
#pragma unroll
        for (int j = 0; j < kChannels; ++j) v[i * kChannels + j] = values[j];
      }
      activate(p.activation, v);
      moments.add(v, kInFlight * kChannels);
    }
  }
  for (; c < width; c += kSpan) {
    const Column<T> column(p.x, b, c);
    Pack<T> pack[1];
    column.template load<1>(pack, t, t + 1);
    Values v;
    pack[0].unpack(p.x.dtype, v);
    activate(p.activation, v);
    moments.add(v, column.count);
  }

  const float offset = warp_reduce(moments.count * moments.mean, Sum{}) / width;
  const float gap = moments.mean - offset;
  const float squares = warp_reduce(moments.squares + moments.count * gap * gap, Sum{});
  if (threadIdx.x % kWarp == 0) {
    p.stats[2 * row] = origin[0] + offset;
    // A variance that overflows would turn the frame into zeros, and nobody would know.
    const float variance = squares / width + p.eps;
    p.stats[2 * row + 1] = variance < INFINITY ? 1 / sqrtf(variance) : NAN;
  }
}

}  // namespace

void norm_stats(const ConvParams& p, Queue queue) {
  with_storage(p.x.dtype, [&](auto element) {
    launch("norm statistics", norm_stats_kernel<decltype(element)>,
           {ceil_div(p.x.batch * p.x.time, kWarps), kThreads}, queue, p);
  });
}

}  // namespace fastctc::cuda
