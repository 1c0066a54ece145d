// Reading and writing rows of float32, bfloat16 or float16 as vectors of float32.
#pragma once

#include "cpu/common/simd.h"
#include "shared/common/params.h"

namespace fastctc::cpu::FASTCTC_ISA {

// A mask of all lanes costs nothing, and GCC 12 warns about the intrinsics that take none.
constexpr uint16_t kAll = 0xffff;

struct Float32 {
  using Element = float;
  using Packed = Floats;
  static FASTCTC_INLINE Floats widen(Packed v) { return v; }
  static FASTCTC_INLINE Packed narrow(Floats v) { return v; }
};

struct BFloat16 {
  using Element = uint16_t;
  using Packed = Shorts;
  static FASTCTC_INLINE Floats widen(Packed v) {
#ifdef __AVX512F__  // GCC would go by halves
    return (Floats)((Bits)_mm512_maskz_cvtepu16_epi32(kAll, (__m256i)v) << 16);
#elif defined(__AVX2__) && FASTCTC_LANES == 8
    return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)v) << 16);
#else
    return (Floats)(__builtin_convertvector(v, Bits) << 16);
#endif
  }
  static FASTCTC_INLINE Packed narrow(Floats v) {
    const Bits bits = (Bits)v;
    const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    return __builtin_convertvector(v == v ? nearest_even : Bits{} + 0x7fc0, Shorts);
  }
};

struct Float16 {
  using Element = uint16_t;
  using Packed = Shorts;
#ifdef __AVX512F__
  static FASTCTC_INLINE Floats widen(Packed v) { return _mm512_maskz_cvtph_ps(kAll, (__m256i)v); }
  static FASTCTC_INLINE Packed narrow(Floats v) {
    return (Packed)_mm512_maskz_cvtps_ph(kAll, v, 0);
  }
#elif defined(__F16C__)
  static FASTCTC_INLINE Floats widen(Packed v) {
    Floats out;
    for (int i = 0; i < kLanes; i += 8) {
      store((float*)&out + i, _mm256_cvtph_ps(load<__m128i>((Element*)&v + i)));
    }
    return out;
  }
  static FASTCTC_INLINE Packed narrow(Floats v) {
    Packed out;
    for (int i = 0; i < kLanes; i += 8) {
      store((Element*)&out + i, _mm256_cvtps_ph(load<__m256>((float*)&v + i), 0));
    }
    return out;
  }
#else
  static constexpr int32_t kRebias = (127 - 15) << 23;
  static FASTCTC_INLINE Floats widen(Packed v) {
    const Ints half = __builtin_convertvector(v, Ints), size = half & 0x7fff;
    const Ints normal = (size << 13) + (size >= 0x7c00 ? splat(2 * kRebias) : splat(kRebias));
    const Ints subnormal = (Ints)(__builtin_convertvector(size, Floats) * 0x1p-24f);
    return (Floats)((Bits)(size < 0x400 ? subnormal : normal) | (Bits)(half & 0x8000) << 16);
  }
  static FASTCTC_INLINE Packed narrow(Floats v) {
    const Bits sign = (Bits)v >> 16 & 0x8000;
    const Floats size = min((Floats)((Bits)v & 0x7fffffff), splat(65536.0f));  // 2^16 becomes inf
    const Bits normal = ((Bits)size - kRebias + 0xfff + ((Bits)size >> 13 & 1)) >> 13;
    // Beside 0.5, a float32 has the spacing of the subnormal halves, so the addition rounds.
    const Bits subnormal = (Bits)(size + 0.5f) - (Bits)splat(0.5f);
    const Bits finite = size < 0x1p-14f ? subnormal : normal;
    return __builtin_convertvector((v == v ? finite : Bits{} + 0x7e00) | sign, Shorts);
  }
#endif
};

// Calls f with the format of a dtype.
template <class F>
FASTCTC_INLINE auto with_format(Dtype dtype, F f) {
  if (dtype == Dtype::bfloat16) return f(BFloat16{});
  if (dtype == Dtype::float16) return f(Float16{});
  return f(Float32{});
}

template <class Format>
struct Row {
  using Element = typename Format::Element;
  using Packed = typename Format::Packed;

  Element* data;
  int64_t stride, width;

  FASTCTC_INLINE Row(const Rows& rows, int64_t b, int64_t t)
      : data(static_cast<Element*>(rows.data) + b * rows.stride_b + t * rows.stride_t),
        stride(rows.stride_v),
        width(rows.width) {}
  FASTCTC_INLINE Row(const void* first, int64_t count)
      : data(static_cast<Element*>(const_cast<void*>(first))), stride(1), width(count) {}

  // Elements v to v + kLanes - 1, which must all exist.
  FASTCTC_INLINE Floats read(int64_t v) const {
    if (__builtin_expect(stride == 1, 1)) return Format::widen(load<Packed>(data + v));
    return Format::widen(generate<Packed>([&](int i) { return data[(v + i) * stride]; }));
  }

  // Lane i < count is element where(i); the others are -inf. count is at least 1.
  template <class F>
  FASTCTC_INLINE Floats pick(int64_t count, F where) const {
    if (count >= kLanes) {
      return Format::widen(generate<Packed>([&](int i) { return data[where(i) * stride]; }));
    }
    const int last = int(count) - 1;
    const auto packed = generate<Packed>([&](int i) { return data[where(min(i, last)) * stride]; });
    return lane_index() <= last ? Format::widen(packed) : splat(-kInf);
  }

  // The elements after the last whole vector, filled up with -inf. There must be one.
  FASTCTC_INLINE Floats read_tail() const {
    const int64_t count = width % kLanes;
    if (width < kLanes) return pick(count, [](int i) { return int64_t{i}; });
    return lane_index() >= int(kLanes - count) ? read(width - kLanes) : splat(-kInf);
  }

  // Elements from v on, filled up with -inf if they end before the vector does.
  FASTCTC_INLINE Floats read_some(int64_t v) const {
    return v + kLanes <= width ? read(v) : pick(width - v, [v](int i) { return v + i; });
  }

  FASTCTC_INLINE void write(int64_t v, Floats values) const {
    if (__builtin_expect(stride == 1, 1)) return store(data + v, Format::narrow(values));
    place(kLanes, [v](int i) { return v + i; }, values);
  }

  template <class F>
  FASTCTC_INLINE void place(int64_t count, F where, Floats values) const {
    const Packed packed = Format::narrow(values);
    if (count >= kLanes) {
      for (int i = 0; i < kLanes; ++i) data[where(i) * stride] = packed[i];
    } else {
      for (int i = 0; i < count; ++i) data[where(i) * stride] = packed[i];
    }
  }
};

// `count` numbers, and then zeros.
FASTCTC_INLINE Floats load_some(const float* from, int64_t count) {
  if (count == kLanes) return load<Floats>(from);
  return generate<Floats>([=](int i) { return i < count ? from[i] : 0.0f; });
}

template <class Format>
FASTCTC_INLINE void write_some(const Row<Format>& to, int64_t c, int64_t count, Floats values) {
  if (count == kLanes) return to.write(c, values);
  to.place(count, [c](int i) { return c + i; }, values);
}

// How many of a sample's columns are in use: the rest of the list is -1.
FASTCTC_INLINE int64_t count_columns(const int32_t* columns, int64_t max_columns) {
  int64_t low = 0, high = max_columns;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (columns[middle] >= 0) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace fastctc::cpu::FASTCTC_ISA
