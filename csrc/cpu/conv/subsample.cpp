// Two 3 x 3 convolutions of stride 2, with a channel in each lane.
//
// The hidden tensor between them exists only as a few rows of one vector of channels, which stay in
// the first cache. For each element of the result, forward takes 45 multiply-adds and writes it
// once. Backward takes 90, and reads the upstream gradient from memory once.
//
// Backward's tasks each own some hidden rows, and keep sums of their own. Those are added in a
// fixed order, so no result depends on the number of threads.
#include "cpu/common/parallel.h"
#include "cpu/common/row_memory.h"
#include "cpu/instruction_set.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

using Kind = SubsampleActivation;

// The rows of the filters.
constexpr int kTaps = 9, kBias = 9, kDepthwise = 10, kDepthwiseBias = 19, kFilterRows = 20;
constexpr int64_t kFramesPerTask = 8;  // forward computes one hidden row more than twice as many
constexpr int64_t kRowsPerTask = 32;   // hidden rows, in backward
constexpr int64_t kMinParallelElements = 1 << 15;

// The sizes of the hidden tensor, and which parts of one sample count.
struct Sample {
  const float* image;
  int64_t image_width, columns;
  int64_t left, end_row, end_column;  // the hidden rows and columns from `left` to these count
  int64_t out_frames;

  Sample(const SubsampleParams& p, int64_t b)
      : image_width(4 * p.out_bins + 3), columns(2 * p.out_bins + 1), left(p.left) {
    image = p.image + b * (4 * p.out_time + 3) * image_width;
    const int64_t length = p.lengths ? min(max(p.lengths[b], int64_t{0}), p.time) : p.time;
    end_row = left + (length + left) / 2;
    end_column = left + (p.bins + left) / 2;
    out_frames = end_row / 2;
  }

  bool has_row(int64_t row) const { return left <= row && row < end_row; }

  FASTCTC_INLINE float under(int64_t row, int64_t column, int tap) const {
    return image[(2 * row + tap / 3) * image_width + 2 * column + tap % 3];
  }
};

// Up to kLanes adjacent channels.
struct Channels {
  int64_t first, count;

  Channels(const SubsampleParams& p, int64_t first)
      : first(first), count(min(p.channels - first, int64_t{kLanes})) {}

  FASTCTC_INLINE Floats filter(const SubsampleParams& p, int row) const {
    return load_some(p.filters + row * p.channels + first, count);
  }

  template <class Format>
  FASTCTC_INLINE Floats read(const Row<Format>& row) const {
    if (count == kLanes) return row.read(first);
    return lane_index() < int(count) ? row.read_some(first) : Floats{};
  }
};

FASTCTC_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

// Fills one hidden row, and unless `slopes` is null the activation's slopes where the row counts.
template <Kind kKind>
void hidden_row(const SubsampleParams& p, const Sample sample, Channels channels, int64_t row,
                Floats* __restrict hidden, Floats* __restrict slopes) {
  const int64_t end = sample.has_row(row) ? sample.end_column : sample.left;
  for (int64_t column = 0; column < sample.left; ++column) hidden[column] = Floats{};
  for (int64_t column = end; column < sample.columns; ++column) hidden[column] = Floats{};
  Floats taps[kTaps];
  for (int tap = 0; tap < kTaps; ++tap) taps[tap] = channels.filter(p, tap);
  const Floats bias = channels.filter(p, kBias);

  for (int64_t column = sample.left; column < end; ++column) {
    Floats sum = bias;
#pragma GCC unroll 9
    for (int tap = 0; tap < kTaps; ++tap) sum += taps[tap] * sample.under(row, column, tap);
    if constexpr (kKind == Kind::relu) {
      hidden[column] = max(Floats{}, sum);  // NaN stays NaN
      if (slopes) slopes[column] = sum <= 0 ? Floats{} : splat(1.0f);
    } else {
      const Floats share = sigmoid(sum);
      hidden[column] = sum * share;
      if (slopes) slopes[column] = share + hidden[column] * (1 - share);
    }
  }
}

// The result's frames from `begin` to `end`, which all count. `room` has three hidden rows.
template <Kind kKind, class Format>
void convolve_frames(const SubsampleForwardParams& params, int64_t b, Channels channels,
                     int64_t begin, int64_t end, Floats* room) {
  const SubsampleParams p = params.problem;
  const Rows out = params.out;
  const Sample sample(p, b);
  const auto slot = [&](int64_t row) { return room + row % 3 * sample.columns; };
  hidden_row<kKind>(p, sample, channels, 2 * begin, slot(2 * begin), nullptr);
  for (int64_t t = begin; t < end; ++t) {
    Floats* const rows[3] = {slot(2 * t), slot(2 * t + 1), slot(2 * t + 2)};
    hidden_row<kKind>(p, sample, channels, 2 * t + 1, rows[1], nullptr);
    hidden_row<kKind>(p, sample, channels, 2 * t + 2, rows[2], nullptr);
    Floats taps[kTaps];
    for (int tap = 0; tap < kTaps; ++tap) taps[tap] = channels.filter(p, kDepthwise + tap);
    const Floats bias = channels.filter(p, kDepthwiseBias);
    for (int64_t f = 0; f < p.out_bins; ++f) {
      Floats sum = bias;
#pragma GCC unroll 9
      for (int tap = 0; tap < kTaps; ++tap) sum += taps[tap] * rows[tap / 3][2 * f + tap % 3];
      write_some(Row<Format>(out, b, t * p.out_bins + f), channels.first, channels.count, sum);
    }
  }
}

template <Kind kKind, class Format>
void forward_task(const SubsampleForwardParams& params, int64_t b, int64_t begin, Floats* room) {
  const SubsampleParams& p = params.problem;
  const int64_t end = min(begin + kFramesPerTask, p.out_time);
  const int64_t end_counting = max(begin, min(end, Sample(p, b).out_frames));
  for (int64_t first = 0; first < p.channels && begin < end_counting; first += kLanes) {
    convolve_frames<kKind, Format>(params, b, Channels(p, first), begin, end_counting, room);
  }
  for (int64_t place = end_counting * p.out_bins; place < end * p.out_bins; ++place) {
    const Row<Format> padding(params.out, b, place);
    __builtin_memset(padding.data, 0, p.channels * sizeof(*padding.data));
  }
}

// What a thread keeps of one hidden row in backward.
struct RowRoom {
  static constexpr int kVectorsPerColumn = 3 + kTaps;
  Floats *hidden, *slopes, *by_hidden;
  Floats* by_patches;  // (columns, 9), whose lanes have yet to be added

  RowRoom(Floats* room, int64_t columns)
      : hidden(room),
        slopes(room + columns),
        by_hidden(room + 2 * columns),
        by_patches(room + 3 * columns) {}
};

// Takes the gradient by the result's frame t back to the hidden row 2t + i. `sums` are by the
// filters' rows.
template <class Format>
void through_depthwise(const SubsampleBackwardParams& params, int64_t b, Channels channels,
                       int64_t t, int i, const RowRoom room, Floats* sums) {
  const SubsampleParams p = params.problem;
  const Rows upstream = params.upstream;
  Floats taps[3], by_taps[3] = {}, by_bias{};
  for (int j = 0; j < 3; ++j) taps[j] = channels.filter(p, kDepthwise + 3 * i + j);
  Floats from_before{};  // what the last place gives to the column that it shares with this one
  for (int64_t f = 0; f < p.out_bins; ++f) {
    const Floats by_out = channels.read(Row<Format>(upstream, b, t * p.out_bins + f));
    room.by_hidden[2 * f] += from_before + taps[0] * by_out;
    room.by_hidden[2 * f + 1] += taps[1] * by_out;
    from_before = taps[2] * by_out;
#pragma GCC unroll 3
    for (int j = 0; j < 3; ++j) by_taps[j] += room.hidden[2 * f + j] * by_out;
    by_bias += by_out;
  }
  room.by_hidden[2 * p.out_bins] += from_before;
  for (int j = 0; j < 3; ++j) sums[kDepthwise + 3 * i + j] += by_taps[j];
  if (i == 1) sums[kDepthwiseBias] += by_bias;  // each frame comes here once
}

// Takes the gradient by a hidden row that counts back through the first convolution.
void through_first(const SubsampleBackwardParams& params, const Sample sample, Channels channels,
                   int64_t row, const RowRoom room, Floats* sums) {
  Floats by_taps[kTaps] = {}, by_bias{};
  for (int64_t column = sample.left; column < sample.end_column; ++column) {
    const Floats slope = room.slopes[column];
    const Floats by_sum = slope == 0 ? Floats{} : slope * room.by_hidden[column];
    room.by_hidden[column] = by_sum;
#pragma GCC unroll 9
    for (int tap = 0; tap < kTaps; ++tap) by_taps[tap] += by_sum * sample.under(row, column, tap);
    by_bias += by_sum;
  }
#pragma GCC unroll 9
  for (int tap = 0; tap < kTaps; ++tap) sums[tap] += by_taps[tap];
  sums[kBias] += by_bias;

  for (int tap = 0; tap < kTaps && params.by_patches; ++tap) {
    const Floats weight = channels.filter(params.problem, tap);
    for (int64_t column = sample.left; column < sample.end_column; ++column) {
      room.by_patches[column * kTaps + tap] += weight * room.by_hidden[column];
    }
  }
}

// `sums` has the filters' rows for each vector of channels.
template <Kind kKind, class Format>
void backward_row(const SubsampleBackwardParams& params, int64_t b, int64_t row, const RowRoom room,
                  Floats* sums) {
  const SubsampleParams& p = params.problem;
  const Sample sample(p, b);
  const int64_t patch_entries = params.by_patches ? sample.columns * kTaps : 0;
  for (int64_t entry = 0; entry < patch_entries; ++entry) room.by_patches[entry] = Floats{};

  const bool is_read = row <= 2 * sample.out_frames;
  for (int64_t first = 0; first < p.channels && is_read; first += kLanes, sums += kFilterRows) {
    const Channels channels(p, first);
    hidden_row<kKind>(p, sample, channels, row, room.hidden, room.slopes);
    for (int64_t column = 0; column < sample.columns; ++column) room.by_hidden[column] = Floats{};
    for (int i = row % 2; i < 3 && i <= row; i += 2) {
      const int64_t t = (row - i) / 2;
      if (t < sample.out_frames) through_depthwise<Format>(params, b, channels, t, i, room, sums);
    }
    if (sample.has_row(row)) through_first(params, sample, channels, row, room, sums);
  }

  const int64_t first_entry = (b * (2 * p.out_time + 1) + row) * patch_entries;
  for (int64_t entry = 0; entry < patch_entries; ++entry) {
    params.by_patches[first_entry + entry] = fold_sum(room.by_patches[entry]);
  }
}

int64_t sums_of_a_task(const SubsampleParams& p) {
  return ceil_div(p.channels, kLanes) * kFilterRows;
}

void add_up_tasks(const SubsampleBackwardParams& params, const Floats* sums, int64_t tasks) {
  const SubsampleParams& p = params.problem;
  const int64_t per_task = sums_of_a_task(p);
  for (int64_t entry = 0; entry < per_task; ++entry) {
    Doubles total{};
    for (int64_t task = 0; task < tasks; ++task) {
      total += __builtin_convertvector(sums[task * per_task + entry], Doubles);
    }
    const Channels channels(p, entry / kFilterRows * kLanes);
    const Row<Float32> row(params.by_filters + entry % kFilterRows * p.channels, p.channels);
    write_some(row, channels.first, channels.count, __builtin_convertvector(total, Floats));
  }
}

// Scratch memory, in vectors.
int64_t forward_room(const SubsampleParams& p) { return 3 * (2 * p.out_bins + 1); }
int64_t backward_room(const SubsampleParams& p) {
  return RowRoom::kVectorsPerColumn * (2 * p.out_bins + 1);
}
int64_t backward_runs(const SubsampleParams& p) {
  return ceil_div(2 * p.out_time + 1, kRowsPerTask);
}

int threads_for(const SubsampleParams& p, int threads) {
  return p.batch * p.out_time * p.out_bins * p.channels < kMinParallelElements ? 1 : threads;
}

}  // namespace

int64_t subsample_forward_scratch(const SubsampleForwardParams& params, int threads) {
  return threads * forward_room(params.problem) * sizeof(Floats);
}

void subsample_forward(const SubsampleForwardParams& params, void* scratch, int threads) {
  const SubsampleParams& p = params.problem;
  ask_for_huge_pages(params.out);
  const int64_t runs = ceil_div(p.out_time, kFramesPerTask);
  with_format(params.out.dtype, [&](auto format) {
    using Format = decltype(format);
    const auto run = p.activation == Kind::relu ? forward_task<Kind::relu, Format>
                                                : forward_task<Kind::silu, Format>;
    parallel_for(p.batch * runs, threads_for(p, threads), [&](int64_t task, int thread) {
      Floats* room = static_cast<Floats*>(scratch) + thread * forward_room(p);
      run(params, task / runs, task % runs * kFramesPerTask, room);
    });
  });
}

int64_t subsample_backward_scratch(const SubsampleBackwardParams& params, int threads) {
  const SubsampleParams& p = params.problem;
  const int64_t sums = p.batch * backward_runs(p) * sums_of_a_task(p);
  return (threads * backward_room(p) + sums) * sizeof(Floats);
}

void subsample_backward(const SubsampleBackwardParams& params, void* scratch, int threads) {
  const SubsampleParams& p = params.problem;
  const int64_t runs = backward_runs(p);
  Floats* const rooms = static_cast<Floats*>(scratch);
  Floats* const all_sums = rooms + threads * backward_room(p);
  with_format(params.upstream.dtype, [&](auto format) {
    using Format = decltype(format);
    const auto run = p.activation == Kind::relu ? backward_row<Kind::relu, Format>
                                                : backward_row<Kind::silu, Format>;
    parallel_for(p.batch * runs, threads_for(p, threads), [&](int64_t task, int thread) {
      const RowRoom room(rooms + thread * backward_room(p), 2 * p.out_bins + 1);
      Floats* sums = all_sums + task * sums_of_a_task(p);
      for (int64_t entry = 0; entry < sums_of_a_task(p); ++entry) sums[entry] = Floats{};
      const int64_t begin = task % runs * kRowsPerTask;
      const int64_t end = min(begin + kRowsPerTask, 2 * p.out_time + 1);
      for (int64_t row = begin; row < end; ++row) run(params, task / runs, row, room, sums);
    });
  });
  add_up_tasks(params, all_sums, p.batch * runs);
}

}  // namespace fastctc::cpu::FASTCTC_ISA
