// Rows that are narrow, or whose classes are not adjacent in memory, with a row to each lane.
#pragma once

#include "cpu/common/rows.h"
#include "cpu/common/transpose.h"

namespace fastctc::cpu::FASTCTC_ISA {

// A class of this many rows is a few whole cache lines, where rows are adjacent.
constexpr int kTile = 128, kTileVectors = kTile / kLanes;
// The classes that are staged in L1 at a time. In place, a stride of a power of two would put them
// all in one cache set.
constexpr int kStaged = 32;
// From this width on, a row's own vectors repay its scalar work.
constexpr int64_t kWideRow = 384;

FASTCTC_INLINE bool takes_row_per_lane(const Rows& x) {
  const int64_t next_row = x.time > 1 ? x.stride_t : x.stride_b;
  return x.batch * x.time >= 16 && (x.width < kWideRow || next_row < x.stride_v);
}

FASTCTC_INLINE bool has_whole_vectors(const Rows& x) {
  return x.stride_v == 1 && x.width >= kLanes;
}

// Up to kTile rows, from number `first` in the order b * T + t. Lanes past the last repeat it.
template <class Format>
struct Tile {
  using Element = typename Format::Element;
  using Packed = typename Format::Packed;

  Element* data;
  int64_t stride, width;
  int count, vectors;
  int64_t offsets[kTile];
  bool adjacent[kTileVectors];
  bool solid;  // whether there are kTile rows, and each class of them is one run of memory

  FASTCTC_INLINE Tile(const Rows& rows, int64_t first, int size)
      : data(static_cast<Element*>(rows.data)),
        stride(rows.stride_v),
        width(rows.width),
        count(size),
        vectors(int(ceil_div(size, kLanes))) {
    int64_t b = first / rows.time, t = first % rows.time;
    for (int i = 0; i < count; ++b, t = 0) {
      const int64_t start = b * rows.stride_b + (t - i) * rows.stride_t;
      const int end = int(min<int64_t>(count, i + rows.time - t));
      for (; i < end; ++i) offsets[i] = start + i * rows.stride_t;
    }
    for (int i = count; i < vectors * kLanes; ++i) offsets[i] = offsets[count - 1];
    const bool steps = (rows.time > 1 ? rows.stride_t : rows.stride_b) == 1;
    for (int j = 0; j < vectors; ++j) {
      const int64_t* at = offsets + j * kLanes;
      adjacent[j] = steps && (j + 1) * kLanes <= count && at[kLanes - 1] - at[0] == kLanes - 1;
    }
    solid =
        steps && count == kTile && first % rows.time + kTile <= (rows.time > 1 ? rows.time : kTile);
  }

  // Of a tile whose classes are adjacent.
  FASTCTC_INLINE Row<Format> row(int i) const { return {data + offsets[i], width}; }

  // Of a solid tile: class v.
  FASTCTC_INLINE Element* run(int64_t v) const { return data + v * stride + offsets[0]; }

  // The same place in the next tile. Asked for between sums, since a burst of these would stall.
  FASTCTC_INLINE void prefetch(int j, int64_t v) const {
    __builtin_prefetch(run(v) + kTile + j * kLanes, 0, 2);
  }

  // Class v of the j-th vector of rows.
  FASTCTC_INLINE Floats read(int j, int64_t v) const {
    const Element* column = data + v * stride;
    const int64_t* at = offsets + j * kLanes;
    if (!adjacent[j]) return Format::widen(generate<Packed>([&](int i) { return column[at[i]]; }));
    return Format::widen(load<Packed>(column + at[0]));
  }

  // The same for kLanes classes from v on, of rows that have whole vectors.
  FASTCTC_INLINE void read_square(int j, int64_t v, Floats (&square)[kLanes]) const {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      square[i] = Format::widen(load<Packed>(data + offsets[j * kLanes + i] + v));
    }
    transpose(square);
  }

  // Each lane's own class.
  FASTCTC_INLINE Floats pick(int j, const int32_t* classes) const {
    const int64_t* at = offsets + j * kLanes;
    return Format::widen(
        generate<Packed>([&](int i) { return data[at[i] + classes[i] * stride]; }));
  }

  FASTCTC_INLINE void write(int j, int64_t v, Floats values) const {
    Element* column = data + v * stride;
    const int64_t* at = offsets + j * kLanes;
    const Packed packed = Format::narrow(values);
    if (adjacent[j]) return store(column + at[0], packed);
    if ((j + 1) * kLanes <= count) {
      for (int i = 0; i < kLanes; ++i) column[at[i]] = packed[i];
    } else {
      for (int i = 0; j * kLanes + i < count; ++i) column[at[i]] = packed[i];
    }
  }
};

// Up to kStaged classes of a tile.
using Staged = Floats[kStaged][kTileVectors];
static_assert(kStaged % kLanes == 0);

// Fills `staged` with z(x) of `count` classes, from class `first` on.
template <class Format, class Z>
FASTCTC_INLINE void stage(const Tile<Format>& x, int64_t first, int count, Z z, Staged& staged) {
  const bool by_squares = x.stride == 1 && x.width >= kLanes;
  for (int j = 0; by_squares && j < x.vectors; ++j) {
    for (int v = 0; v < count; v += kLanes) {
      const int repeated = int(max<int64_t>(first + v + kLanes - x.width, 0));
      Floats square[kLanes];
      x.read_square(j, first + v - repeated, square);
      for (int i = repeated; i < kLanes; ++i) staged[v + i - repeated][j] = z(square[i]);
    }
  }
  for (int v = 0; !by_squares && v < count; ++v) {
    if (x.solid) {
      const auto* run = x.run(first + v);
      for (int j = 0; j < kTileVectors; ++j) {
        staged[v][j] = z(Format::widen(load<typename Format::Packed>(run + j * kLanes)));
      }
    } else {
      for (int j = 0; j < x.vectors; ++j) staged[v][j] = z(x.read(j, first + v));
    }
  }
}

// RunningSum for a vector of rows. As there, the maximum's term of 1 is kept out of the sum.
struct LaneSums {
  Floats top, others, lost;  // `lost` is the rounding error of `others`, as in Kahan's summation
  Floats spread;             // as in RowSummary
};

struct NoFurtherSums {
  FASTCTC_INLINE void operator()(const Staged&, int, int64_t, int, const LaneSums&, Floats) const {}
};

// Scans z(x) in each of the tile's rows. Unless `weights` is null it also fills the spreads, and
// leaves the sum of the class weights there. further(staged, j, first, count, sums, top) sees each
// vector's staged classes, with its sums before them and its top after them.
template <class Format, class Z, class Further = NoFurtherSums>
FASTCTC_INLINE void scan_tile(const Tile<Format>& x, Z z, const float* class_weight, float* weights,
                              LaneSums* sums, Further further = {}) {
  Staged staged;
  double before = 0;
  for (int j = 0; j < x.vectors; ++j)
    sums[j] = {splat(-__FLT_MAX__), splat(-1.0f), Floats{}, Floats{}};
  for (int64_t first = 0; first < x.width; first += kStaged) {
    const int count = int(min<int64_t>(kStaged, x.width - first));
    const auto weight = [&](int v) { return class_weight ? class_weight[first + v] : 1.0f; };
    stage(x, first, count, z, staged);
    for (int j = 0; j < x.vectors; ++j) {
      LaneSums s = sums[j];
      Floats top = s.top, small{};
      for (int v = 0; v < count; ++v) top = max(staged[v][j], top);
      further(staged, j, first, count, s, top);
      if (first > 0 && any(top > s.top)) {
        const Floats shrink = exp_bounded(s.top - top);
        small = top > s.top ? (s.others + 1) * shrink : Floats{};
        s.others = top > s.top ? splat(-1.0f) : s.others;
        s.lost = top > s.top ? Floats{} : s.lost;
        if (before != 0) s.spread += float(before) * (top - s.top);
      }
      Ints ones{};
      Floats spread{};
#pragma GCC unroll 4
      for (int v = 0; v < count; ++v) {
        if (x.solid) x.prefetch(j, first + v);
        const Floats gap = staged[v][j] - top;
        ones -= gap == 0;
        small += gap == 0 ? Floats{} : exp_bounded(gap);
        if (weights) spread -= weight(v) * gap;
      }
      const Floats whole = s.others + __builtin_convertvector(ones, Floats), more = small - s.lost;
      const Floats others = whole + more;
      sums[j] = {top, others, (others - whole) - more, s.spread + spread};
    }
    for (int v = 0; weights && v < count; ++v) before += weight(v);
  }
  if (weights) *weights = float(before);
}

}  // namespace fastctc::cpu::FASTCTC_ISA
