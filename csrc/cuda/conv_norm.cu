// The stats of the convolution's layer norm, which conv.cuh defines. A warp takes a frame, and
// reads each element once however wide that is.
#include "cuda/conv.cuh"
#include "cuda/conv_math.cuh"

namespace fastctc::cuda {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarp;
constexpr int kSpan = kWarp * kChannels;  // the channels of one load by a warp
constexpr int kInFlight = 4;

template <int Count>
__device__ __forceinline__ float add_in_pairs(const Values* v, int first) {
  if constexpr (Count == 1) {
    return v[first / kChannels][first % kChannels];
  } else {
    return add_in_pairs<Count / 2>(v, first) + add_in_pairs<Count / 2>(v, first + Count / 2);
  }
}

// Of values less `origin`. Measured from its first value, a constant frame has an exact mean and a
// variance of zero.
struct Moments {
  float origin, count = 0, mean = 0, squares = 0;

  // Of `size` more values, whose squares about their own centre have been added.
  __device__ __forceinline__ void merge(float centre, int size) {
    const float gap = centre - mean, step = gap * size * rows::reciprocal_flushed(count + size);
    squares += gap * step * count;
    mean += step;
    count += size;
  }

  // Added in pairs, equal values have an exact centre even without the origin.
  __device__ __forceinline__ void add(const Values (&v)[kInFlight]) {
    const float centre = add_in_pairs<kInFlight * kChannels>(v, 0) / (kInFlight * kChannels);
    float own = 0;
    for_each_element<kInFlight>(
        [&](int f, int j) { own += (v[f][j] - centre) * (v[f][j] - centre); });
    squares += own;
    merge(centre - origin, kInFlight * kChannels);
  }

  __device__ __forceinline__ void add(Values& v, int size) {
    float centre = 0;
#pragma unroll
    for (int j = 0; j < kChannels; ++j) centre += j < size ? v[j] -= origin : 0.0f;
    centre *= rows::reciprocal_flushed(size);
#pragma unroll
    for (int j = 0; j < kChannels; ++j)
      squares += j < size ? (v[j] - centre) * (v[j] - centre) : 0.0f;
    merge(centre, size);
  }
};

struct Stats {
  ConvParams p;
  PackedRows x;
};

template <class T>
__global__ void __launch_bounds__(kThreads) norm_stats_kernel(const Stats q) {
  const ConvParams& p = q.p;
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp, width = p.x.width;
  const int64_t b = row / p.x.time, t = row - b * p.x.time;
  if (b >= p.x.batch || !Sample(p, b).counts(t)) return;
  T* frame = row_at<T>(p.x, b, t);
  float origin = read({frame, p.x.dtype}, 0, true), unused;
  if (p.activation == Activation::gelu) activate<T, Activation::gelu>(origin, unused);
  if (p.activation == Activation::silu) activate<T, Activation::silu>(origin, unused);

  Moments moments{origin};
  int64_t c = threadIdx.x % kWarp * kChannels;
#pragma unroll 1
  for (; c < q.x.whole_channels - (kInFlight - 1) * kSpan; c += kInFlight * kSpan) {
    Pack<T> packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) packs[i] = Pack<T>::whole(frame + c + i * kSpan);
    Values v[kInFlight];
    activate(p, packs, v);
    moments.add(v);
  }
#pragma unroll 1
  for (; c < width; c += kSpan) {
    const Column<T> column(q.x, b, c);
    Pack<T> pack[1];
    column.load(Frames<1, 1>{int(t), int(t) + 1}, pack);
    Values v[1];
    activate(p, pack, v);
    moments.add(v[0], clamp<int64_t>(width - c, 0, kChannels));
  }

  const float offset = warp_reduce(moments.count * moments.mean, Sum{}) / width;
  const float gap = moments.mean - offset;
  const float squares = warp_reduce(moments.squares + moments.count * gap * gap, Sum{});
  if (threadIdx.x % kWarp == 0) {
    p.stats[2 * row] = origin + offset;
    // A variance that overflows would turn the frame into zeros, and nobody would know.
    const float variance = squares / width + p.eps;
    p.stats[2 * row + 1] = variance < INFINITY ? 1 / sqrtf(variance) : NAN;
  }
}

}  // namespace

void norm_stats(const ConvParams& p, Queue queue) {
  with_storage(p.x.dtype, [&](auto element) {
    launch("norm statistics", norm_stats_kernel<decltype(element)>,
           {ceil_div(p.x.batch * p.x.time, kWarps), kThreads}, queue, Stats{p, p.x});
  });
}

}  // namespace fastctc::cuda
