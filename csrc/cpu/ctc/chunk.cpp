// A chunk of the fused CTC head's logits, on the rows primitive. With p the softmax, g a frame's
// factor and d the gradient by p that the conditioning sends back,
//
//   grad = g * (p - posterior) + p * (d - sum p d)
//
// A row is read from memory once and written once; the passes in between find it in L2.
#include "cpu/common/rows.h"
#include "cpu/instruction_set.h"
#include "shared/ctc/chunk_frame.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

// sum exp(x - top) * d
template <class Format>
FASTCTC_INLINE double weigh(const Row<Format> x, const Row<Format> d, float top) {
  double total = 0;
  for (int64_t start = 0; start < x.width; start += kBlock) {
    Floats sums{};
    for (int64_t v = start; v < min(start + kBlock, x.width); v += kLanes) {
      prefetch_ahead(d, v);
      sums += lane_index() < int(x.width - v) ? exp(x.read(v) - top) * d.read(v) : Floats{};
    }
    total += fold_sum(sums);
  }
  return total;
}

template <class Format>
FASTCTC_INLINE void frame_row(const CtcChunkParams& p, int64_t i) {
  const Row<Format> x(p.logits, 0, i);
  Frame frame(p, i);
  if (p.excess) p.excess[frame.index] = 0;
  if (!frame.counts && p.mode == ChunkMode::gradient) return clear_row(x);
  if (p.bias) {
    const Row<Format> bias(static_cast<const typename Format::Element*>(p.bias), x.width);
    map_row(x, [](Floats v, Floats term) { return v + term; }, x, bias);
  }
  const int32_t* columns = p.columns + frame.sample * p.max_columns;
  const int64_t count = frame.g == 0 ? 0 : count_columns(columns, p.max_columns);
  const Row<Float32> labels(p.label_logits + frame.index * p.max_columns, count);
  const auto scatter = [&](const Row<Format> to, auto values) {
    for (int64_t u = 0; u < count; u += kLanes) {
      to.place(count - u, [&](int j) { return columns[u + j]; }, values(u));
    }
  };

  scatter(x, [&](int64_t u) { return labels.read_some(u); });
  const RunningSum sum = sum_exp(x);
  const float top = sum.top, share = float(1 / sum.sum);
  frame.see(float(sum.sum));
  const float g = frame.g;
  if (p.excess && frame.counts) {
    const float* stats = p.label_stats + 2 * frame.index;
    p.excess[frame.index] = frame.excess(share, (top - stats[0]) + (sum.log_sum() - stats[1]));
  }
  if (p.mode == ChunkMode::loss) return;
  if (p.mode == ChunkMode::gradient && g == 0) return clear_row(x);
  const auto softmax = [top, share](Floats v) { return exp(v - top) * share; };
  if (p.mode == ChunkMode::softmax) return map_row(x, softmax, x);

  // The label columns are written again, so that their difference is rounded only once. A frame
  // whose factor is NaN is complete without that, and has no posterior.
  const Row<Float32> posterior(p.posterior + frame.index * p.max_columns, count);
  const auto from_loss = [&](int64_t u) {
    return (softmax(labels.read_some(u)) - posterior.read_some(u)) * g;
  };
  if (p.mode == ChunkMode::gradient) {
    map_row(x, [top, factor = g * share](Floats v) { return exp(v - top) * factor; }, x);
    if (g == g) scatter(x, from_loss);
    return;
  }

  const auto* first = static_cast<typename Format::Element*>(p.feedback) + i * p.logits.stride_t;
  const Row<Format> d(first, x.width);
  const Row<Float32> d_labels(p.scratch + i * p.max_columns, count);
  const float mean = float(weigh(x, d, top) / sum.sum);
  for (int64_t u = 0; u < count; u += kLanes) {
    const Floats values = d.pick(count - u, [&](int j) { return columns[u + j]; });
    d_labels.place(count - u, [u](int j) { return u + j; }, values);
  }
  map_row(d, [=](Floats v, Floats dv) { return softmax(v) * (dv - mean + g); }, x, d);
  map_row(x, softmax, x);
  if (g != g) return;
  scatter(d, [&](int64_t u) {
    return from_loss(u) + softmax(labels.read_some(u)) * (d_labels.read_some(u) - mean);
  });
}

}  // namespace

void ctc_chunk(const CtcChunkParams& p, int threads) {
  with_format(p.logits.dtype, [&](auto format) {
    for_each_row(p.logits, threads, [&](int64_t, int64_t i) { frame_row<decltype(format)>(p, i); });
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
