// The passes of the convolution's layer norm that need whole frames. With v = act(x), a frame's
// stats are its mean m and r = 1 / sqrt(mean((v - m)^2) + eps). With z = (v - m) r and
// h = dn * norm_weight, the gradients are
//
//   x:  act'(x) r (h - mean(h) - z mean(h z))     norm_weight: sum dn z     norm_bias: sum dn
//
// Both kernels are bound by memory, and read each element once however wide a frame is: the sums of
// h and h z come from the convolution's backward kernel. Warps work alone.
#include "cuda/conv.cuh"

namespace fastctc::cuda {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarp;
constexpr int kSpan = kWarp * kChannels;  // the channels of one load by a warp
constexpr int kInFlight = 4;
constexpr int64_t kMaxGroups = 512, kMinGroupFrames = 8;

__device__ __forceinline__ int64_t warp_index() {
  return int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
}

template <class T>
__global__ void __launch_bounds__(kThreads) norm_stats_kernel(const ConvParams p) {
  const int64_t row = warp_index(), b = row / p.x.time, t = row % p.x.time, width = p.x.width;
  if (b >= p.x.batch || t >= Sample(p, b).frames) return;
  // Measured from its first value, a constant frame has an exact mean and a variance of zero.
  float origin[] = {read({row_at<T>(p.x, b, t), p.x.dtype}, 0, true)};
  activate(p.activation, origin);

  // Each pack is centred on its own mean, and then merged into the thread's moments.
  float count = 0, mean = 0, squares = 0;
  for (int64_t first = threadIdx.x % kWarp * kChannels; first < width; first += kInFlight * kSpan) {
    Pack<T> packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kSpan < width) packs[i].load(p.x, b, t, first + i * kSpan);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int size = clamp<int64_t>(width - first - i * kSpan, 0, kChannels);
      if (size == 0) break;
      Values v;
      packs[i].unpack(p.x.dtype, v);
      activate(p.activation, v);
      float centre = 0;
#pragma unroll
      for (int j = 0; j < kChannels; ++j) centre += j < size ? v[j] -= origin[0] : 0.0f;
      centre = __fdividef(centre, size);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) {
        squares += j < size ? (v[j] - centre) * (v[j] - centre) : 0.0f;
      }
      const float gap = centre - mean, share = __fdividef(size, count + size);
      squares += gap * gap * count * share;
      mean += gap * share;
      count += size;
    }
  }
  const float offset = warp_reduce(count * mean, Sum{}) / width;
  squares = warp_reduce(squares + count * (mean - offset) * (mean - offset), Sum{});
  if (threadIdx.x % kWarp == 0) {
    p.stats[2 * row] = origin[0] + offset;
    // A variance that overflows would turn the frame into zeros, and nobody would know.
    const float variance = squares / width + p.eps;
    p.stats[2 * row + 1] = variance < INFINITY ? 1 / sqrtf(variance) : NAN;
  }
}

// A warp takes kSpan channels through a group of frames.
template <class T>
__global__ void __launch_bounds__(kThreads, 5) norm_backward_kernel(const NormBackwardParams q) {
  const ConvParams& p = q.p.conv;
  const int64_t width = p.x.width, spans = ceil_div(width, kSpan), group = warp_index() / spans;
  if (group >= q.partials.groups) return;
  const int lane = threadIdx.x % kWarp;
  const int64_t c = warp_index() % spans * kSpan + lane * kChannels;
  const int64_t rows = p.x.batch * p.x.time, end = rows * (group + 1) / q.partials.groups;
  const float per_channel = 1.0f / width;
  Values weight, weight_sums = {}, bias_sums = {};
#pragma unroll
  for (int j = 0; j < kChannels; ++j) weight[j] = read(p.norm_weight, c + j, c + j < width);

  int64_t row = rows * group / q.partials.groups, b = row / p.x.time, t = row % p.x.time;
  for (; row < end; ++row, ++t) {
    if (t == p.x.time) t = 0, ++b;
    Values grad = {};
    if (t < Sample(p, b).frames) {
      Pack<T> x;
      Pack<float> upstream;
      x.load(p.x, b, t, c);
      upstream.load(q.dn, b, t, c);
      const float mean = p.stats[2 * row], scale = p.stats[2 * row + 1];
      float h = 0, hz = 0;
      for (int64_t strip = lane; strip < q.strips; strip += kWarp) {
        const FrameSums sums = q.frame_sums[row * q.strips + strip];
        h += sums.h, hz += sums.hz;
      }
      h = warp_reduce(h, Sum{}) * per_channel, hz = warp_reduce(hz, Sum{}) * per_channel;
      Values v, slope, dn;
      x.unpack(p.x.dtype, v);
      upstream.unpack(Dtype::float32, dn);
      activate(p.activation, v, slope);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) {
        const float z = (v[j] - mean) * scale;
        weight_sums[j] += dn[j] * z;
        bias_sums[j] += dn[j];
        grad[j] = (dn[j] * weight[j] - h - z * hz) * (slope[j] * scale);
      }
    }
    if (q.p.grad_x.data) Pack<T>::store(q.p.grad_x, b, t, c, grad);
  }
  const Rows partials{q.partials.data, Dtype::float32, 0, 0, width, 2 * width, width, 1};
  Pack<float>::store(partials, group, 0, c, weight_sums);
  Pack<float>::store(partials, group, 1, c, bias_sums);
}

}  // namespace

void norm_stats(const ConvParams& p, Queue queue) {
  with_storage(p.x.dtype, [&](auto element) {
    launch("norm statistics", norm_stats_kernel<decltype(element)>,
           {ceil_div(p.x.batch * p.x.time, kWarps), kThreads}, queue, p);
  });
}

int norm_groups(const Rows& x) {
  return clamp<int64_t>(ceil_div(x.batch * x.time, kMinGroupFrames), 0, kMaxGroups);
}

void norm_backward(const NormBackwardParams& q, Queue queue) {
  const int64_t warps = q.partials.groups * ceil_div(q.dn.width, kSpan);
  with_storage(q.p.conv.x.dtype, [&](auto element) {
    launch("norm gradient", norm_backward_kernel<decltype(element)>,
           {ceil_div(warps, kWarps), kThreads}, queue, q);
  });
}

}  // namespace fastctc::cuda
