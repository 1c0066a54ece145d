// Every cell's scores under a softmax over only its sample's C columns.
//
// A cell takes H * C multiply-adds, and moves nothing to or from memory but its scores. The hidden
// rows of a few cells are made in L1, and multiplied there with the columns' weights, which a task
// has gathered into L2. The product holds kTileCells by 2 vectors of sums in registers.
#include "cpu/instruction_set.h"
#include "cpu/transducer/hidden.h"
#include "shared/common/arena.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int kTileCells = kLanes == 16 ? 10 : 6;  // for 32 registers, or 16
constexpr int kPanel = 2 * kLanes;                 // the columns that are multiplied at once
constexpr int64_t kTaskCells = 1500;               // enough to hide the gathering of the weights

// One thread's scratch memory.
struct Workspace {
  int64_t hidden_stride, logits_stride;
  float* panels;  // (columns / kPanel, H, kPanel)
  float* bias;    // (columns)
  float* hidden;  // (kTileCells, hidden_stride)
  float* logits;  // (kTileCells, logits_stride)

  Workspace(const JoinerScoresParams& p, Arena& arena)
      : hidden_stride(round_up(p.joiner.width, 32) + 16),  // which spreads rows over cache sets
        logits_stride(round_up(p.max_columns + p.durations, kPanel)),
        panels(arena.take<float>(logits_stride * p.joiner.width)),
        bias(arena.take<float>(logits_stride)),
        hidden(arena.take<float>(kTileCells * hidden_stride)),
        logits(arena.take<float>(kTileCells * logits_stride)) {}
};

int64_t workspace_bytes(const JoinerScoresParams& p) {
  Arena arena{0};
  Workspace(p, arena);
  return arena.used;
}

// The sample's columns and then the durations, filled up with zeros. Returns how many there are.
template <class Format>
int64_t gather_layer(const JoinerScoresParams& p, int64_t sample, const Workspace& work) {
  const int64_t width = p.joiner.width;
  const int32_t* columns = p.columns + sample * p.max_columns;
  const int64_t tokens = count_columns(columns, p.max_columns);
  const int64_t count = tokens + p.durations;
  for (int64_t j = 0; j < round_up(count, kPanel); ++j) {
    float* column = work.panels + j / kPanel * width * kPanel + j % kPanel;
    if (j >= count) {
      work.bias[j] = 0;
      for (int64_t c = 0; c < width; ++c) column[c * kPanel] = 0;
      continue;
    }
    const int64_t row = j < tokens ? columns[j] : p.weight.time - (count - j);
    const Row<Format> weight(p.weight, 0, row);
    work.bias[j] = p.bias ? p.bias[row] : 0;
    for (int64_t c = 0; c < width; ++c) column[c * kPanel] = element(weight, c);
  }
  return count;
}

template <JoinerActivation kActivation>
void make_hidden(const JoinerParams p, const Place (&places)[kTileCells], const Workspace& work) {
  CellInputs cells[kTileCells];
  for (int i = 0; i < kTileCells; ++i) cells[i] = CellInputs::at(p, places[i]);
  float* const hidden = work.hidden;
  const int64_t stride = work.hidden_stride;
  for_each_vector(0, p.width, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
    const Bits keys = p.seed ? dropout_keys(*p.seed, places[0].sample, c) : Bits{};
    for (int i = 0; i < kTileCells; ++i) {
      Floats values = activated<kActivation>(cells[i].sum(c, count));
      if (p.seed) values *= cells[i].kept(p, keys);
      store(hidden + i * stride + c, values);
    }
  });
}

// The tile's logits in the `Vectors` vectors of columns from `first` on.
template <int Vectors>
void multiply_panel(const Workspace& work, int64_t width, int64_t first) {
  const float* panel = work.panels + first * width;
  Floats sums[kTileCells][Vectors] = {};
  for (int64_t c = 0; c < width; ++c) {
    Floats weights[Vectors];
    for (int j = 0; j < Vectors; ++j) weights[j] = load<Floats>(panel + c * kPanel + j * kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < kTileCells; ++i) {
      const Floats hidden = splat(work.hidden[i * work.hidden_stride + c]);
      for (int j = 0; j < Vectors; ++j) sums[i][j] += hidden * weights[j];
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kTileCells; ++i) {
    for (int j = 0; j < Vectors; ++j) {
      const int64_t column = first + j * kLanes;
      const Floats logits = sums[i][j] + load<Floats>(work.bias + column);
      store(work.logits + i * work.logits_stride + column, logits);
    }
  }
}

// The sample's cells that count are numbered row by row. This takes those from `begin` to `end`.
void score_cells(const JoinerScoresParams& p, int64_t sample, int64_t begin, int64_t end,
                 const Workspace& work) {
  const CellGrid& grid = p.joiner.grid;
  const int64_t states = grid.sizes[sample] + 1;
  const int64_t columns = with_format(
      p.weight.dtype, [&](auto format) { return gather_layer<decltype(format)>(p, sample, work); });
  for (int64_t first = begin; first < end; first += kTileCells) {
    Place places[kTileCells];
    for (int i = 0; i < kTileCells; ++i) {
      const int64_t cell = min(first + i, end - 1);  // the last tile repeats its last cell
      places[i] = {sample, cell / states, cell % states};
    }
    with_activation(p.joiner.activation, [&](auto activation) {
      make_hidden<decltype(activation)::value>(p.joiner, places, work);
    });
    for (int64_t column = 0; column < columns; column += kPanel) {
      if (columns - column > kLanes) {
        multiply_panel<2>(work, p.joiner.width, column);
      } else {
        multiply_panel<1>(work, p.joiner.width, column);
      }
    }
    for (int i = 0; i < min<int64_t>(kTileCells, end - first); ++i) {
      const Row<Float32> logits(work.logits + i * work.logits_stride, columns);
      float* scores = p.scores + places[i].cell(grid) * (kTokenFields + p.durations);
      write_scores(logits, p.durations, 0, places[i].label(grid), true, scores);
    }
  }
}

}  // namespace

int64_t joiner_scores_scratch(const JoinerScoresParams& p, int threads) {
  return threads * workspace_bytes(p);
}

void joiner_scores(const JoinerScoresParams& p, void* scratch, int threads) {
  const CellGrid& grid = p.joiner.grid;
  const int64_t tasks_per_sample = ceil_div(grid.time * grid.states, kTaskCells);
  const int64_t bytes = workspace_bytes(p);
  parallel_for(grid.batch * tasks_per_sample, threads, [&](int64_t task, int thread) {
    const int64_t sample = task / tasks_per_sample;
    const int64_t cells = int64_t{grid.frames[sample]} * (grid.sizes[sample] + 1);
    const int64_t begin = task % tasks_per_sample * kTaskCells;
    if (begin >= cells) return;
    Arena arena{reinterpret_cast<uintptr_t>(scratch) + thread * bytes};
    score_cells(p, sample, begin, min(begin + kTaskCells, cells), Workspace(p, arena));
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
