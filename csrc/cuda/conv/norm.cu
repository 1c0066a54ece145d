// The stats of the convolution's layer norm, which launchers.cuh defines. Half a warp takes a
// frame, and reads each element once however wide that is.
#include "cuda/conv/arithmetic.cuh"
#include "cuda/conv/launchers.cuh"

namespace fastctc::cuda {
namespace {

constexpr int kThreads = 128, kLanes = kWarp / 2, kFrames = kThreads / kLanes;
constexpr int kSpan = kLanes * kChannels;  // the channels of one load by a frame's lanes

__device__ __forceinline__ float add_across_frame(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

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
  template <int Count>
  __device__ __forceinline__ void add(const Values (&v)[Count]) {
    static_assert((Count & (Count - 1)) == 0);
    const float centre = add_in_pairs<Count * kChannels>(v, 0) / (Count * kChannels);
    float own[Count] = {};
    for_each_element<Count>(
        [&](int f, int j) { own[f] += (v[f][j] - centre) * (v[f][j] - centre); });
#pragma unroll
    for (int f = 1; f < Count; ++f) own[0] += own[f];
    squares += own[0];
    merge(centre - origin, Count * kChannels);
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
  float per_channel = 1.0 / x.width;
};

// Adds whole packs from channel c on, InFlight at a time.
template <int InFlight, class T>
__device__ __forceinline__ void add_packs(const Stats& q, const T* frame, int64_t& c,
                                          Moments& moments) {
#pragma unroll 1
  for (; c < q.x.whole_channels - (InFlight - 1) * kSpan; c += InFlight * kSpan) {
    Pack<T> packs[InFlight];
#pragma unroll
    for (int i = 0; i < InFlight; ++i) packs[i] = Pack<T>::whole(frame + c + i * kSpan);
    Values v[InFlight];
    activate(q.p, packs, v);
    moments.add(v);
  }
}

// Of this thread's share of the frame.
template <class T>
__device__ __forceinline__ Moments moments_of(const Stats& q, int64_t b, int t) {
  const ConvParams& p = q.p;
  T* frame = row_at<T>(p.x, b, t);
  float origin = read({frame, p.x.dtype}, 0, true), unused;
  if (p.activation == Activation::gelu) activate<T, Activation::gelu>(origin, unused);
  if (p.activation == Activation::silu) activate<T, Activation::silu>(origin, unused);

  Moments moments{origin};
  int64_t c = threadIdx.x % kLanes * kChannels;
  add_packs<8>(q, frame, c, moments);
  add_packs<2>(q, frame, c, moments);
#pragma unroll 1
  for (; c < p.x.width; c += kSpan) {
    Pack<T> pack[1];
    Column<T>(q.x, b, c).load(Frames<1, 1>{t, t + 1}, pack);
    Values v[1];
    activate(p, pack, v);
    moments.add(v[0], clamp<int64_t>(p.x.width - c, 0, kChannels));
  }
  return moments;
}

template <class T>
__global__ void __launch_bounds__(kThreads) norm_stats_kernel(const Stats q) {
  const ConvParams& p = q.p;
  const int64_t row = int64_t{blockIdx.x} * kFrames + threadIdx.x / kLanes;
  const int64_t b = row / p.x.time, t = row - b * p.x.time;
  const bool live = b < p.x.batch && Sample(p, b).counts(t);
  const Moments moments = live ? moments_of<T>(q, b, t) : Moments{};

  const float offset = add_across_frame(moments.count * moments.mean) * q.per_channel;
  const float gap = moments.mean - offset;
  const float squares = add_across_frame(moments.squares + moments.count * gap * gap);
  if (live && threadIdx.x % kLanes == 0) {
    p.stats[2 * row] = moments.origin + offset;
    // A variance that overflows would turn the frame into zeros, and nobody would know.
    const float variance = squares * q.per_channel + p.eps;
    p.stats[2 * row + 1] = variance < INFINITY ? 1 / sqrtf(variance) : NAN;
  }
}

}  // namespace

void norm_stats(const ConvParams& p, Queue queue) {
  with_storage(p.x.dtype, [&](auto element) {
    launch("norm statistics", norm_stats_kernel<decltype(element)>,
           {ceil_div(p.x.batch * p.x.time, kFrames), kThreads}, queue, Stats{p, p.x});
  });
}

}  // namespace fastctc::cuda
