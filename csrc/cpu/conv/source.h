// An input of the convolution, read a frame of one strip at a time.
#pragma once

#include "cpu/common/transpose.h"
#include "cpu/conv/memory.h"
#include "shared/common/arena.h"

namespace fastctc::cpu::FASTCTC_ISA {

constexpr int kStrip = 512;          // channels
constexpr int kPitch = kStrip + 16;  // of scratch rows, so that a column uses every cache set
static_assert(kStrip % kLanes == 0);

using Line = float[kPitch];

// A frame of a channels-first tensor has each of its channels in another cache line. So such a
// tensor is transposed a block of frames at a time. Two blocks are kept, since a halo reaches back.
class Source {
 public:
  FASTCTC_INLINE Source(const Rows* rows, Arena& arena)
      : rows(rows),
        transposes(rows && rows->data && rows->stride_t == 1 && rows->stride_v > 1 &&
                   rows->time >= kFrames && rows->width >= kLanes),
        blocks(transposes ? arena.take<Line>(2 * kFrames) : nullptr) {}

  // As Channels::read. The strip must be the same in every call.
  FASTCTC_INLINE const float* read(Channels strip, int64_t b, int64_t t, float* buffer) {
    if (!transposes || strip.count < kLanes) return strip.read(*rows, b, t, buffer);
    copy_from_block(strip, b, t, buffer);
    return buffer;
  }

 private:
  static constexpr int kFrames = 32;
  static_assert(kFrames % kLanes == 0);

  const Rows* rows;
  bool transposes;
  Line* blocks;
  int64_t held[2] = {-1, -1};  // b * T + the block's first frame

  __attribute__((noinline)) void copy_from_block(Channels strip, int64_t b, int64_t t, float* to) {
    // The last block, and the last square of channels in each, overlap the one before.
    const int64_t first = min(t / kFrames * kFrames, rows->time - kFrames), slot = t / kFrames % 2;
    Line* block = blocks + slot * kFrames;
    if (held[slot] != b * rows->time + first) {
      held[slot] = b * rows->time + first;
      for (int i = 0; i < kFrames; ++i) store(block[i] + strip.count, Floats{});
      for (int64_t c = 0; c < strip.count; c += kLanes) {
        transpose_squares(strip, b, first, min(c, strip.count - kLanes), block);
      }
    }
    const float* from = block[t - first];
    for (int c = 0; c < strip.count; c += kLanes) store(to + c, load<Floats>(from + c));
  }

  FASTCTC_INLINE void transpose_squares(Channels strip, int64_t b, int64_t first, int64_t c,
                                        Line* block) const {
    for (int t = 0; t < kFrames; t += kLanes) {
      Floats square[kLanes];
      with_format(rows->dtype, [&](auto format) __attribute__((always_inline)) {
        const Row<decltype(format)> row(*rows, b, first + t);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          const auto* at = row.data + (strip.first + c + i) * row.stride;
          square[i] = format.widen(load<typename decltype(format)::Packed>(at));
          if (c + 2 * kLanes <= strip.count) __builtin_prefetch(at + kLanes * row.stride, 0, 2);
        }
      });
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(block[t + i] + c, square[i]);
    }
  }
};

}  // namespace fastctc::cpu::FASTCTC_ISA
