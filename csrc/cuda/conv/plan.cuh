// How the convolution's kernels share out their work.
//
// A block takes a strip of channels through a range of tiles of frames. Its threads take two roles
// in turn. To move data, a thread has a pack of channels in every kStep-th frame. To multiply, it
// has a pair of channels and a run of frames. Between the roles is shared memory, with a line of
// float32 for each frame.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/conv/memory.cuh"

namespace fastctc::cuda {

template <int Strip, int Threads, int Run>
struct Tiling {
  static constexpr int kStrip = Strip, kThreads = Threads, kRun = Run;
  static constexpr int kPacks = Strip / kChannels, kStep = Threads / kPacks;
  static constexpr int kPairs = Strip / 2, kSlots = Threads / kPairs;
  static constexpr int kTile = kSlots * Run, kRows = kTile / kStep;
  static_assert(kRows >= 2 && kTile % kStep == 0 && kPacks <= kWarp);

  // Eight threads at a time each move half a pack. To spread them over all banks, a long line has
  // its packs' second halves after all the first, and a line as wide as the banks is padded.
  static constexpr int kSecondHalf = kPacks >= 8 ? Strip / 2 : 4;
  static constexpr int kPitch = Strip == 32 ? Strip + 4 : Strip;

  static __device__ int position(unsigned channel) {
    return kPacks >= 8 ? channel / 8 * 4 + channel % 8 / 4 * kSecondHalf + channel % 4 : channel;
  }

  // A pair's taps are adjacent, so that a load gets two. An odd number of loads spreads the pairs
  // over all banks.
  static __host__ __device__ constexpr int tap_pitch(int taps) { return ((taps + 1) >> 1 | 1) * 4; }

  // A window is a tile after its halo, the K - 1 frames before it.
  static constexpr size_t window_bytes(int taps) { return line_bytes(taps - 1 + kTile); }
  static constexpr size_t parameter_bytes(int taps) {
    return line_bytes(4) + sizeof(float) * kPairs * tap_pitch(taps);
  }
  static constexpr size_t line_bytes(int lines) { return sizeof(float) * kPitch * lines; }
  // Of a kernel that correlates one window into a tile of results.
  static constexpr size_t one_window_bytes(int taps) {
    return parameter_bytes(taps) + window_bytes(taps) + line_bytes(kTile);
  }
};

using Usual = Tiling<32, 128, 16>;
using Narrow = Tiling<kChannels, kWarp, 8>;  // for long kernels on GPUs with little shared memory

constexpr size_t kUsualShared = 48 << 10;

inline int most_shared(Queue queue) {
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, queue.device),
        "question about shared memory");
  return bytes;
}

// Calls f with the first tiling whose bytes(tiling) the device has.
template <class First, class... Others, class Bytes, class F>
void with_tiling(Queue queue, Bytes bytes, F f) {
  if constexpr (sizeof...(Others) > 0) {
    if (const size_t needed = bytes(First{});
        needed > kUsualShared && needed > size_t(most_shared(queue))) {
      return with_tiling<Others...>(queue, bytes, f);
    }
  }
  f(First{});
}

// Blocks are strips times groups. A group is `share` tiles of the batch, in order.
struct Plan {
  // The threads that keep a large GPU busy with arithmetic.
  static constexpr int64_t kWave = 32768;
  // Tiles, beside which a block's start and its first halo cost little.
  static constexpr int64_t kLongShare = 6;

  int threads;
  int64_t strips, tiles_per_sample, tiles, share, groups;

  // There is a wave of threads, and more once each block has a long share. Each sample's tiles go
  // on for `lag` frames past its end.
  template <class G>
  Plan(G, const Rows& x, int lag = 0, int64_t wave = kWave, int64_t max_groups = INT32_MAX)
      : threads(G::kThreads),
        strips(ceil_div(x.width, G::kStrip)),
        tiles_per_sample(x.time ? ceil_div(x.time + lag, G::kTile) : 0),
        tiles(x.batch * tiles_per_sample) {
    const int64_t in_wave = clamp<int64_t>(wave / threads / strips, 1, max_groups);
    share = clamp<int64_t>(ceil_div(tiles, in_wave), 1, kLongShare);
    share = clamp<int64_t>(ceil_div(tiles, max_groups), share, INT64_MAX);
    groups = ceil_div(tiles, share);
  }

  template <class Params>
  void launch(const char* name, void (*kernel)(Params), size_t bytes, Queue queue,
              const Params& params) const {
    // The limit is the same in every call, since other host threads may be launching too.
    if (bytes > kUsualShared) allow_shared(name, kernel, most_shared(queue));
    cuda::launch(name, kernel, {strips * groups, threads, bytes}, queue, params);
  }
};

}  // namespace fastctc::cuda
