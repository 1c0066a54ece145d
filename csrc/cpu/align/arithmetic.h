// The arithmetic of forced alignment: four frames of Viterbi's recursion, in float64.
//
// Slot i holds the best scores of the i-th blank and of the label after it. With `before` the label
// of slot i - 1, and y a frame's log-probabilities,
//
//   blank' = max(blank, before) + y[blank]
//   label' = max(label, blank, before unless it is the same class) + y[label]
//
// Looking up y[label] lane by lane would cost more than the rest. So a table has each class's y for
// two frames side by side, and one load for each lane serves both. A vector of slots stays in
// registers for the whole pass, and a frame of it takes nine operations.
#pragma once

#include "cpu/common/row_memory.h"

namespace fastctc::cpu::FASTCTC_ISA {

constexpr int kPass = 4;            // frames
constexpr int kSlots = kLanes / 2;  // in a vector
constexpr int64_t kTile = 1024;     // the most slots in a pass
constexpr double kNever = -__builtin_inf();

using Scores = double __attribute__((vector_size(8 * kSlots)));

template <int (*Pattern)(int), std::size_t... I>
FASTCTC_INLINE Scores mix(Scores a, Scores b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern(I)...);
#else
  return __builtin_shuffle(a, b, Pairs{Pattern(I)...});
#endif
}

// `shuffle`, for these vectors.
template <int (*Pattern)(int)>
FASTCTC_INLINE Scores mix(Scores a, Scores b) {
  return mix<Pattern>(a, b, std::make_index_sequence<kSlots>{});
}

constexpr int one_lane_up(int i) { return kSlots - 1 + i; }

template <int Member>
constexpr int of_each_pair(int i) {
  return i % 2 * kSlots + i / 2 * 2 + Member;
}

template <int Half>
constexpr int in_turn(int i) {
  return i % 2 * kLanes + Half * kSlots + i / 2;
}

// The pairs of entries[0], entries[2], ... in a table.
FASTCTC_INLINE Scores pairs_at(const double (*table)[2], const int32_t* entries) {
#if defined(__AVX2__) && FASTCTC_LANES == 8  // GCC would load each number by itself
  return _mm256_loadu2_m128d(table[entries[2]], table[entries[0]]);
#elif defined(__AVX512F__)
  const __m256d low = _mm256_loadu2_m128d(table[entries[2]], table[entries[0]]);
  const __m256d high = _mm256_loadu2_m128d(table[entries[6]], table[entries[4]]);
  return _mm512_maskz_insertf64x4(0xff, _mm512_castpd256_pd512(low), high, 1);
#else
  return generate<Scores>([&](int i) { return table[entries[i / 2 * 2]][i % 2]; });
#endif
}

FASTCTC_INLINE void widen_into(double (*pairs)[2], Floats values) {
#if defined(__AVX2__) && FASTCTC_LANES == 8  // GCC would go by quarters
  store(pairs, _mm256_cvtps_pd(_mm256_castps256_ps128(values)));
  store(pairs + 2, _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1)));
#else
  store(pairs, __builtin_convertvector(values, Doubles));
#endif
}

struct Counting {
  int32_t numbers[kTile] = {};
  constexpr Counting() {
    for (int i = 0; i < kTile; ++i) numbers[i] = i;
  }
};
constexpr Counting kCounting;

// Some slots' labels. The wildcard's entry is V, the one after the classes, and its class is 0.
struct SlotLabels {
  const int32_t *classes, *entries;
  int64_t count;
};

// The y of one pass. The table has every class if there are few, and otherwise each slot's own.
struct Emissions {
  alignas(64) double table[kPass / 2][kTile][2];
  double blank[kPass];
  const int32_t* entries;  // of each slot

  // From frame t on, where `last` stands in for those after it.
  template <class Format>
  FASTCTC_INLINE void fill(const Rows& x, int64_t b, int64_t t, int64_t last, int64_t blank_class,
                           const SlotLabels& labels) {
    const bool by_class = x.width <= min(kTile - 1, kSlots * labels.count);
    const int64_t count = by_class ? x.width : labels.count;
    const int32_t* classes = labels.classes;
    entries = by_class ? labels.entries : kCounting.numbers;
    for (int k = 0; k < kPass; k += 2) {
      const Row<Format> even(x, b, min(t + k, last)), odd(x, b, min(t + k + 1, last));
      const auto put = [&](int64_t j, Floats first, Floats second) {
        widen_into(table[k / 2] + j, shuffle<in_turn<0>>(first, second));
        widen_into(table[k / 2] + j + kSlots, shuffle<in_turn<1>>(first, second));
      };
      for (int64_t j = 0; j < count; j += kLanes) {
        const auto own = [&](int i) { return classes[j + i]; };
        if (by_class) {
          put(j, even.read_some(j), odd.read_some(j));
        } else {
          put(j, even.pick(kLanes, own), odd.pick(kLanes, own));
        }
      }
      blank[k] = even.pick(1, [=](int) { return blank_class; })[0];
      blank[k + 1] = odd.pick(1, [=](int) { return blank_class; })[0];
    }
  }

  // After `fill`, gives the wildcard its y in each frame of the pass.
  FASTCTC_INLINE void set_wildcard(int64_t width, const SlotLabels& labels, const double* y) {
    const auto set = [&](int64_t entry) {
      for (int k = 0; k < kPass; ++k) table[k / 2][entry][k % 2] = y[k];
    };
    if (entries == labels.entries) return set(width);
    for (int64_t i = 0; i < labels.count; ++i) {
      if (labels.entries[i] == width) set(i);
    }
  }
};

// Advances `slots` slots, rounded up to vectors. A row of states has its labels `pitch` after its
// blanks. With `Keep` each frame goes to the next row, and otherwise the row is overwritten. `edge`
// has the label before the first slot as each frame finds it, and gets the last slot's in its
// place.
template <bool Keep>
FASTCTC_INLINE void advance(double* row, int64_t pitch, int64_t slots, const double* differs,
                            const Emissions& y, double* edge) {
  Scores below[kPass];
  for (int k = 0; k < kPass; ++k) below[k] = edge[k] - Scores{};
  const int32_t* entries = y.entries;
  for (int64_t i = 0; i < slots; i += kSlots) {
    Scores blank = load<Scores>(row + i), label = load<Scores>(row + pitch + i);
    const auto may_skip = load<Scores>(differs + i) != 0;
    Scores emitted[kPass];
    for (int k = 0; k < kPass; k += 2) {
      const Scores even = pairs_at(y.table[k / 2], entries + i);
      const Scores odd = pairs_at(y.table[k / 2], entries + i + 1);
      emitted[k] = mix<of_each_pair<0>>(even, odd);
      emitted[k + 1] = mix<of_each_pair<1>>(even, odd);
    }
#pragma GCC unroll 4
    for (int k = 0; k < kPass; ++k) {
      const Scores either = max(mix<one_lane_up>(below[k], label), blank);
      below[k] = label;
      label = max(may_skip ? either : blank, label) + emitted[k];
      blank = either + y.blank[k];
      if (!Keep && k < kPass - 1) continue;
      double* to = row + (Keep ? 2 * (k + 1) * pitch : 0) + i;
      store(to, blank);
      store(to + pitch, label);
    }
  }
  for (int k = 0; k < kPass; ++k) edge[k] = below[k][kSlots - 1];
}

}  // namespace fastctc::cpu::FASTCTC_ISA
