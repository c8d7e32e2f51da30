// All that differs between instruction sets. Each operation gives a lane the same bits on all.
#pragma once

#include <cstring>
#include <type_traits>

#include "../kernels.h"

#if defined(ATTNPIN_AVX512) || defined(ATTNPIN_AVX2)
#include <immintrin.h>
#elif defined(ATTNPIN_NEON)
#include <arm_neon.h>
#endif

#define ATTNPIN_UNROLL _Pragma("GCC unroll 32")

namespace attnpin::ATTNPIN_ISA {

// A register tile is kTileRows by kTileVectors accumulators.
#if defined(ATTNPIN_AVX512)
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(ATTNPIN_AVX2)
constexpr int kLanes = 8, kTileVectors = 2;
#elif defined(ATTNPIN_NEON)
constexpr int kLanes = 4, kTileVectors = 4;
#else
constexpr int kLanes = 4, kTileVectors = 2;
#endif
constexpr int kTileRows = 6, kTileWidth = kTileVectors * kLanes;
constexpr float kInfinity = __builtin_inff();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Longs = std::uint64_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(4 * kLanes)));
using Narrow = std::uint16_t __attribute__((vector_size(2 * kLanes)));

// clang-format off
struct BFloat16 { std::uint16_t bits; };
struct Float16 { std::uint16_t bits; };
// clang-format on

// Calls body(T{}) with the element type of a float dtype.
template <class Body>
ATTNPIN_INLINE auto with_type(DType dtype, const Body& body) {
  if (dtype == DType::bf16) return body(BFloat16{});
  if (dtype == DType::f16) return body(Float16{});
  return body(float{});
}

// Calls body(std::integral_constant<int, n>) for 1 <= n <= Most.
template <int Most, class Body>
ATTNPIN_INLINE void with_constant(i64 n, const Body& body) {
  if constexpr (Most > 1)
    if (n < Most) return with_constant<Most - 1>(n, body);
  body(std::integral_constant<int, Most>{});
}

// Subtracting zero changes no value, not even -0, and compiles to a broadcast.
ATTNPIN_INLINE Vec splat(float x) { return x - Vec{}; }

ATTNPIN_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

ATTNPIN_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(ATTNPIN_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(ATTNPIN_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(ATTNPIN_NEON)
  return vfmaq_f32(c, a, b);
#else
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#endif
}

// Keeps `best` where `x` is NaN.
ATTNPIN_INLINE Vec larger(Vec x, Vec best) {
#if defined(ATTNPIN_AVX512)
  return _mm512_max_ps(x, best);
#elif defined(ATTNPIN_AVX2)
  return _mm256_max_ps(x, best);
#else
  return x > best ? x : best;
#endif
}

ATTNPIN_INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }
ATTNPIN_INLINE Ints is_finite(Vec x) { return abs(x) < kInfinity; }

ATTNPIN_INLINE bool any(Ints flags) {
#if defined(ATTNPIN_AVX512)
  return _mm512_test_epi32_mask(__m512i(flags), __m512i(flags)) != 0;
#elif defined(ATTNPIN_AVX2)
  return _mm256_movemask_ps(Vec(flags)) != 0;
#else
  return (flags[0] | flags[1] | flags[2] | flags[3]) != 0;
#endif
}

template <class V = Vec>
ATTNPIN_INLINE V load(const void* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class V>
ATTNPIN_INLINE void store(void* to, V x) {
  std::memcpy(to, &x, sizeof x);
}

// Reads fewer bytes than a vector holds, and fills up with zeros.
template <class V>
ATTNPIN_INLINE V load_part(const void* from, i64 bytes) {
#if defined(ATTNPIN_AVX512)
  const __mmask64 mask = (std::uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64)
    return V(_mm512_maskz_loadu_epi8(mask, from));
  else
    return V(_mm256_maskz_loadu_epi8(__mmask32(mask), from));
#else
  V x{};
  std::memcpy(&x, from, bytes);
  return x;
#endif
}

template <class V>
ATTNPIN_INLINE void store_part(void* to, V x, i64 bytes) {
#if defined(ATTNPIN_AVX512)
  const __mmask64 mask = (std::uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64)
    _mm512_mask_storeu_epi8(to, mask, __m512i(x));
  else
    _mm256_mask_storeu_epi8(to, __mmask32(mask), __m256i(x));
#else
  std::memcpy(to, &x, bytes);
#endif
}

ATTNPIN_INLINE Bits extend(Narrow x) {
#if defined(ATTNPIN_AVX512)
  return Bits(_mm512_cvtepu16_epi32(__m256i(x)));
#elif defined(ATTNPIN_AVX2)
  return Bits(_mm256_cvtepu16_epi32(__m128i(x)));
#else
  return __builtin_convertvector(x, Bits);
#endif
}

// One byte for each lane.
ATTNPIN_INLINE Ints read_flags(const char* from) {
#if defined(ATTNPIN_AVX512)
  return Ints(_mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif defined(ATTNPIN_AVX2)
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<i64>(from))));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

ATTNPIN_INLINE Vec widen(Narrow x, BFloat16) { return Vec(extend(x) << 16); }

ATTNPIN_INLINE Narrow narrow(Vec x, BFloat16) {
  const Bits bits = Bits(x), rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  return __builtin_convertvector(x == x ? rounded : Bits{} + 0x7fc0u, Narrow);
}

ATTNPIN_INLINE Vec widen(Narrow x, Float16) {
#if defined(ATTNPIN_AVX512)
  return _mm512_cvtph_ps(__m256i(x));
#elif defined(ATTNPIN_AVX2)
  return _mm256_cvtph_ps(__m128i(x));
#elif defined(ATTNPIN_NEON)
  return vcvt_f32_f16(float16x4_t(x));
#else
  const Bits bits = extend(x), magnitude = (bits & 0x7fffu) << 13;
  const Bits finite = Bits(Vec(magnitude) * 0x1p112f);
  return Vec((magnitude >= 0x0f800000u ? magnitude | 0x7f800000u : finite) | (bits >> 15 << 31));
#endif
}

ATTNPIN_INLINE Narrow narrow(Vec x, Float16) {
#if defined(ATTNPIN_AVX512)
  return Narrow(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(ATTNPIN_AVX2)
  return Narrow(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(ATTNPIN_NEON)
  return Narrow(vcvt_f16_f32(x));
#else
  const Vec size = abs(x);
  const Bits bits = Bits(size);
  // Adding 0.5 rounds to a multiple of 2^-24, float16's smallest step.
  const Bits subnormal = Bits(size + 0.5f) - 0x3f000000u;
  const Bits normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  Bits half = size < 0x1p-14f ? subnormal : normal;
  half = size >= 65520.0f ? Bits{} + 0x7c00u : half;
  half = x == x ? half : Bits{} + 0x7e00u;
  return __builtin_convertvector(half | (Bits(x) >> 31 << 15), Narrow);
#endif
}

// The first `count` elements (or a full vector's worth) as float32, then zeros.
template <class T>
ATTNPIN_INLINE Vec read(const T* from, i64 count = kLanes) {
  if constexpr (std::is_same_v<T, float>)
    return count >= kLanes ? load(from) : load_part<Vec>(from, 4 * count);
  else
    return widen(count >= kLanes ? load<Narrow>(from) : load_part<Narrow>(from, 2 * count), T{});
}

template <class T>
ATTNPIN_INLINE void write(T* to, Vec x, i64 count = kLanes) {
  if constexpr (std::is_same_v<T, float>)
    count >= kLanes ? store(to, x) : store_part(to, x, 4 * count);
  else
    count >= kLanes ? store(to, narrow(x, T{})) : store_part(to, narrow(x, T{}), 2 * count);
}

// The same for a dtype known only at run time, from element `at` of a row.
ATTNPIN_INLINE Vec read(DType dtype, const char* row, i64 at, i64 count) {
  if (dtype == DType::f32) return read(reinterpret_cast<const float*>(row) + at, count);
  if (dtype == DType::bf16) return read(reinterpret_cast<const BFloat16*>(row) + at, count);
  return read(reinterpret_cast<const Float16*>(row) + at, count);
}

ATTNPIN_INLINE void write(DType dtype, char* row, i64 at, Vec x, i64 count) {
  if (dtype == DType::f32) return write(reinterpret_cast<float*>(row) + at, x, count);
  if (dtype == DType::bf16) return write(reinterpret_cast<BFloat16*>(row) + at, x, count);
  write(reinterpret_cast<Float16*>(row) + at, x, count);
}

// What writing x in this dtype and reading it back would give.
ATTNPIN_INLINE Vec rounded(DType dtype, Vec x) {
  if (dtype == DType::f32) return x;
  if (dtype == DType::bf16) return widen(narrow(x, BFloat16{}), BFloat16{});
  return widen(narrow(x, Float16{}), Float16{});
}

// Of the first half of the lanes, and of the second. Ties go to even. Needs |x| < 2^62.
ATTNPIN_INLINE void nearest_integers(Vec x, Longs (&halves)[2]) {
#if defined(ATTNPIN_AVX512)
  halves[0] = Longs(_mm512_cvtps_epi64(_mm512_castps512_ps256(x)));
  halves[1] = Longs(_mm512_cvtps_epi64(_mm512_extractf32x8_ps(x, 1)));
#elif defined(ATTNPIN_AVX2)
  // It converts only to 32 bits. Taking the high part away is exact.
  const __m256i high = _mm256_cvtps_epi32(x * 0x1p-31f);
  const __m256i low = _mm256_cvtps_epi32(x - Vec(_mm256_cvtepi32_ps(high)) * 0x1p31f);
  const auto joined = [](__m128i upper, __m128i lower) {
    return (Longs(_mm256_cvtepi32_epi64(upper)) << 31) + Longs(_mm256_cvtepi32_epi64(lower));
  };
  halves[0] = joined(_mm256_castsi256_si128(high), _mm256_castsi256_si128(low));
  halves[1] = joined(_mm256_extracti128_si256(high, 1), _mm256_extracti128_si256(low, 1));
#else
  ATTNPIN_UNROLL for (int i = 0; i < kLanes; ++i) halves[i / 2][i % 2] = __builtin_llrintf(x[i]);
#endif
}

ATTNPIN_INLINE void transpose(Vec (&x)[kLanes]) {
#if defined(ATTNPIN_AVX512)
  Vec t[16];
  ATTNPIN_UNROLL for (int i = 0; i < 16; i += 4) {
    const Vec a = _mm512_unpacklo_ps(x[i], x[i + 1]), b = _mm512_unpacklo_ps(x[i + 2], x[i + 3]);
    const Vec c = _mm512_unpackhi_ps(x[i], x[i + 1]), d = _mm512_unpackhi_ps(x[i + 2], x[i + 3]);
    t[i] = _mm512_shuffle_ps(a, b, 0x44), t[i + 1] = _mm512_shuffle_ps(a, b, 0xee);
    t[i + 2] = _mm512_shuffle_ps(c, d, 0x44), t[i + 3] = _mm512_shuffle_ps(c, d, 0xee);
  }
  ATTNPIN_UNROLL for (int i = 0; i < 4; ++i) {
    const Vec a = _mm512_shuffle_f32x4(t[i], t[i + 4], 0x88);
    const Vec b = _mm512_shuffle_f32x4(t[i + 8], t[i + 12], 0x88);
    const Vec c = _mm512_shuffle_f32x4(t[i], t[i + 4], 0xdd);
    const Vec d = _mm512_shuffle_f32x4(t[i + 8], t[i + 12], 0xdd);
    x[i] = _mm512_shuffle_f32x4(a, b, 0x88), x[i + 8] = _mm512_shuffle_f32x4(a, b, 0xdd);
    x[i + 4] = _mm512_shuffle_f32x4(c, d, 0x88), x[i + 12] = _mm512_shuffle_f32x4(c, d, 0xdd);
  }
#elif defined(ATTNPIN_AVX2)
  Vec t[8];
  ATTNPIN_UNROLL for (int i = 0; i < 8; i += 4) {
    const Vec a = _mm256_unpacklo_ps(x[i], x[i + 1]), b = _mm256_unpacklo_ps(x[i + 2], x[i + 3]);
    const Vec c = _mm256_unpackhi_ps(x[i], x[i + 1]), d = _mm256_unpackhi_ps(x[i + 2], x[i + 3]);
    t[i] = _mm256_shuffle_ps(a, b, 0x44), t[i + 1] = _mm256_shuffle_ps(a, b, 0xee);
    t[i + 2] = _mm256_shuffle_ps(c, d, 0x44), t[i + 3] = _mm256_shuffle_ps(c, d, 0xee);
  }
  ATTNPIN_UNROLL for (int i = 0; i < 4; ++i) {
    x[i] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x20);
    x[i + 4] = _mm256_permute2f128_ps(t[i], t[i + 4], 0x31);
  }
#else
  const Vec a = x[0], b = x[1], c = x[2], d = x[3];
  ATTNPIN_UNROLL for (int i = 0; i < 4; ++i) x[i] = Vec{a[i], b[i], c[i], d[i]};
#endif
}

// To the second-level cache, or with 3 to the first. Any address will do: a prefetch never faults.
template <int Locality = 2>
ATTNPIN_INLINE void prefetch(const char* base, i64 offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(base) + offset), 0, Locality);
}

}  // namespace attnpin::ATTNPIN_ISA
