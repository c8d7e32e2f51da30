// Products of a few float32 rows with a large operand that is read once, where it lies. They
// form the same chains as multiply.h, so a row gets the same bits alone as among many.
#pragma once

#include "pack.h"

namespace attnpin::ATTNPIN_ISA {

// Up to this many rows, streaming beats packing.
constexpr int kFewRows = kLanes == 16 ? 8 : 4;

// Lines in memory that a loop will want soon, fetched a little at a time while it works.
class Upcoming {
 public:
  explicit Upcoming(const Lines& lines) : lines_(lines), bytes_(lines.length * width(lines.dtype)) {
    if (lines.count > 0) current_ = lines[0];
  }

  // Fetches in address order, which memory serves fastest.
  template <int CacheLines>
  ATTNPIN_INLINE void fetch() {
    if (line_ >= lines_.count) return;
    ATTNPIN_UNROLL for (int i = 0; i < CacheLines; ++i) prefetch(current_, at_ + 64 * i);
    if ((at_ += 64 * CacheLines) < bytes_) return;
    at_ = 0;
    if (++line_ < lines_.count) current_ = lines_[line_];
  }

 private:
  Lines lines_;
  i64 bytes_, line_ = 0, at_ = 0;
  const char* current_ = nullptr;
};

template <class T, int Rows>
void dot_lines_as(Packed x, const Lines& lines, i64 chunk, float* out, i64 out_pitch,
                  const Lines& next) {
  // bfloat16 is transposed two elements at a time, and taken apart afterwards.
  constexpr bool kPaired = std::is_same_v<T, BFloat16>;
  constexpr int kStep = kPaired ? 2 * kLanes : kLanes,
                kCacheLines = kLanes * kStep * sizeof(T) / 64;
  const T* line[kLanes];
  for (int i = 0; i < kLanes; ++i)
    line[i] = reinterpret_cast<const T*>(lines[min(i, lines.count - 1)]);
  Upcoming upcoming(next);
  Vec sums[Rows];

  const auto step = [&](i64 at, auto whole) __attribute__((always_inline)) {
    const i64 count = whole ? kStep : lines.length - at;
    Vec block[kLanes];
    ATTNPIN_UNROLL for (int i = 0; i < kLanes; ++i) {
      if constexpr (kPaired)
        block[i] = whole ? load(line[i] + at) : load_part<Vec>(line[i] + at, 2 * count);
      else
        block[i] = read(line[i] + at, count);
    }
    transpose(block);
    ATTNPIN_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i % 2 == 0 && i < kCacheLines) upcoming.fetch<2>();
      ATTNPIN_UNROLL for (int half = 0; half <= kPaired; ++half) {
        const Bits bits = Bits(block[i]);
        const Vec column = Vec(!kPaired ? bits : half ? bits & 0xffff0000u : bits << 16);
        const float* words = x.words + at + (kPaired ? 2 * i + half : i);
        ATTNPIN_UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r] = fma(splat(words[r * x.pitch]), column, sums[r]);
        }
      }
    }
  };

  for (i64 at = 0; at < lines.length;) {
    const bool first = at == 0;
    const i64 end = min(at + chunk, lines.length);
    ATTNPIN_UNROLL for (int r = 0; r < Rows; ++r) sums[r] = Vec{};
    for (; at + kStep <= end; at += kStep) step(at, std::true_type{});
    if (at < end) step(at, std::false_type{}), at = end;
    ATTNPIN_UNROLL for (int r = 0; r < Rows; ++r) {
      store(out + r * out_pitch, first ? sums[r] : load(out + r * out_pitch) + sums[r]);
    }
  }
}

// The pitch of the rows that dot_lines takes. They must be zero past their length.
inline i64 dot_pitch(i64 length) { return round_up(length, 2 * kLanes) + 16; }

inline Packed pack_for_dots(const Lines& rows, float* to) {
  const i64 pitch = dot_pitch(rows.length);
  for (i64 r = 0; r < rows.count; ++r)
    for (i64 at = round_up(rows.length, kLanes); at < pitch; at += kLanes)
      store(to + r * pitch + at, Vec{});
  return pack(rows, Words::single, to, pitch);
}

// out[r][i] = x[r] . lines[i], for up to kFewRows rows and kLanes lines. A new chain starts every
// `chunk` elements, and the chains' sums are added in order.
inline void dot_lines(Packed x, i64 rows, const Lines& lines, i64 chunk, float* out, i64 out_pitch,
                      const Lines& next) {
  with_type(lines.dtype, [&](auto type) {
    with_constant<kFewRows>(rows, [&](auto r) {
      dot_lines_as<decltype(type), decltype(r)::value>(x, lines, chunk, out, out_pitch, next);
    });
  });
}

template <class T, int Rows, int Vectors, bool Whole>
ATTNPIN_INLINE void weigh_columns(Packed weights, const Lines& lines, i64 at, float* sums_at,
                                  i64 pitch, Upcoming& upcoming) {
  Vec sums[Rows][Vectors];
  ATTNPIN_UNROLL for (int r = 0; r < Rows; ++r) {
    ATTNPIN_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] =
        load(sums_at + r * pitch + v * kLanes);
  }
  for (i64 j = 0; j < lines.count; ++j) {
    const T* line = reinterpret_cast<const T*>(lines[j]) + at;
    upcoming.fetch<int(ceil_div(Vectors * kLanes * sizeof(T), 64))>();
    Vec lanes[Vectors];
    ATTNPIN_UNROLL for (int v = 0; v < Vectors; ++v) {
      lanes[v] = read(line + v * kLanes, Whole ? kLanes : lines.length - at);
    }
    ATTNPIN_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec weight = splat(weights.words[r * weights.pitch + j]);
      ATTNPIN_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] =
          fma(weight, lanes[v], sums[r][v]);
    }
  }
  ATTNPIN_UNROLL for (int r = 0; r < Rows; ++r) {
    ATTNPIN_UNROLL for (int v = 0; v < Vectors; ++v)
        store(sums_at + r * pitch + v * kLanes, sums[r][v]);
  }
}

template <class T, int Rows>
void weigh_lines_as(Packed weights, const Lines lines, float* sums, i64 pitch, const Lines& next) {
  // As many accumulators as fit beside the values and a weight.
  constexpr int kVectors = Rows <= (kTileVectors == 4 ? 6 : 2) ? 4 : 2;
  Upcoming upcoming(next);
  i64 at = 0;
  for (; at + kVectors * kLanes <= lines.length; at += kVectors * kLanes)
    weigh_columns<T, Rows, kVectors, true>(weights, lines, at, sums + at, pitch, upcoming);
  for (; at < lines.length; at += kLanes)
    weigh_columns<T, Rows, 1, false>(weights, lines, at, sums + at, pitch, upcoming);
}

// Continues sums[r] += weights[r][j] * lines[j] over the lines, for up to kFewRows rows.
inline void weigh_lines(Packed weights, i64 rows, const Lines& lines, float* sums, i64 pitch,
                        const Lines& next) {
  with_type(lines.dtype, [&](auto type) {
    with_constant<kFewRows>(rows, [&](auto r) {
      weigh_lines_as<decltype(type), decltype(r)::value>(weights, lines, sums, pitch, next);
    });
  });
}

}  // namespace attnpin::ATTNPIN_ISA
