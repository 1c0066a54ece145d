// Checks each sample's lengths and labels, and finds its distinct label columns, a block a sample.
//
// Each position looks for its label's first and next occurrence. That is O(L^2) at worst, which is
// less than the lattice's O(T * L), and needs no atomics.
#include "cuda/common/device.cuh"
#include "cuda/common/launch.cuh"

namespace fastctc::cuda {
namespace {

constexpr int kThreads = 256;

struct Params : CtcForwardParams {
  CtcColumns out;
};

struct Count {
  int before, total;
};

// How many of the block's threads have `flag` set. Is a barrier.
__device__ Count count_flags(bool flag) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const unsigned votes = __ballot_sync(kAllLanes, flag);
  int* by_warp = shared<int>();
  if (lane == 0) by_warp[warp] = __popc(votes);
  __syncthreads();
  Count count{__popc(votes & ((1u << lane) - 1)), 0};
  for (int w = 0; w < kThreads / kWarp; ++w) {
    count.before += w < warp ? by_warp[w] : 0;
    count.total += by_warp[w];
  }
  __syncthreads();
  return count;
}

__global__ void __launch_bounds__(kThreads) labels_kernel(const Params p) {
  const int64_t b = blockIdx.x, given = p.input_lengths[b], length = p.target_lengths[b];
  const int64_t frames = given >= 0 && given <= p.x.time ? given : p.x.time;
  const int thread = threadIdx.x;
  bool valid = frames == given && length >= 0 && length <= p.longest;
  int64_t start = b * p.target_width;
  if (!p.padded) {
    // One wrong length moves the labels of other samples, so it spoils them all.
    int64_t before = 0, total = 0;
    for (int64_t i = thread; i < p.x.batch; i += kThreads) {
      const int64_t n = p.target_lengths[i];
      const int64_t share = n >= 0 && n <= p.target_width ? n : p.target_width + 1;
      before += i < b ? share : 0;
      total += share;
    }
    start = block_reduce(before, Sum{});
    valid &= block_reduce(total, Sum{}) == p.target_width;
  }
  const bool masked = p.weight && p.weight[b] == 0;
  const auto plane = [&](Plane i) { return p.out.places + (b * kPlanes + i) * (p.longest + 1); };
  int32_t *label_of = plane(kLabelOfPosition), *column_of = plane(kColumnOfPosition);

  int size = valid && !masked ? int(length) : 0;
  bool bad = false;
  for (int at = thread; at <= size; at += kThreads) {
    const int64_t label = at == 0 ? p.blank : p.targets[start + at - 1];
    bad |= label < 0 || label >= p.x.width;
    label_of[at] = int32_t(label);
  }
  if (count_flags(bad).total > 0) valid = false, size = 0;
  if (thread == 0) {
    p.out.frames[b] = masked ? 0 : int32_t(frames);
    p.out.sizes[b] = valid || masked ? size : -1;
  }

  if (size > frames) size = 0;  // it has no alignment, and `columns` may have no room for it
  int32_t* columns = p.out.columns + b * p.max_columns;
  int used = 0;
  for (int first = 0; first <= size; first += kThreads) {
    const int at = first + thread;
    int earliest = -1;
    if (at <= size) {
      const int32_t label = label_of[at];
      int next = at + 1;
      while (label_of[++earliest] != label) continue;
      while (next <= size && label_of[next] != label) ++next;
      plane(kNextPosition)[at] = next <= size ? next : -1;
    }
    const Count fresh = count_flags(earliest == at);
    if (earliest == at) {
      const int column = column_of[at] = used + fresh.before;
      columns[column] = label_of[at];
      plane(kFirstPositionOfColumn)[column] = at;
    }
    used += fresh.total;
    __syncthreads();
    if (at <= size && earliest != at) column_of[at] = column_of[earliest];
  }
  for (int64_t u = used + thread; u < p.max_columns; u += kThreads) columns[u] = -1;
}

}  // namespace

void ctc_labels(const CtcForwardParams& p, const CtcColumns& out, Queue queue) {
  use_device(queue.device);
  launch("labels", labels_kernel, {p.x.batch, kThreads, kReduceBytes}, queue, Params{p, out});
}

}  // namespace fastctc::cuda
