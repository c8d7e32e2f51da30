// Copies operands into the form that the multiplication loops read: 32-bit words, each one float32
// or two bfloat16 that are neighbours in the sum ("pairs").
#pragma once

#include "vector.h"

namespace attnpin::ATTNPIN_ISA {

// Runs of contiguous elements, evenly spaced or listed in a table.
struct Lines {
  DType dtype;
  i64 count, length;
  const char* base;
  i64 stride;  // between lines, in bytes; with a table, added to each entry
  const char* const* table = nullptr;

  ATTNPIN_INLINE const char* operator[](i64 i) const {
    return table ? table[i] + stride : base + i * stride;
  }

  ATTNPIN_INLINE Lines only(Range lines) const {
    if (table) return {dtype, lines.size(), length, nullptr, stride, table + lines.begin};
    return {dtype, lines.size(), length, base + lines.begin * stride, stride};
  }

  // The same for a range that may run past the end.
  ATTNPIN_INLINE Lines those_in(Range lines) const {
    return only(lines.begin < min(lines.end, count) ? Range{lines.begin, min(lines.end, count)}
                                                    : Range{});
  }

  ATTNPIN_INLINE i64 bytes() const { return length * width(dtype); }

  ATTNPIN_INLINE Lines shifted(i64 bytes) const {
    Lines moved = *this;
    table ? void(moved.stride += bytes) : void(moved.base += bytes);
    return moved;
  }

  ATTNPIN_INLINE void prefetch_lines(Range lines) const {
    const i64 size = bytes();
    for (i64 i = lines.begin; i < min(lines.end, count); ++i) {
      const char* line = (*this)[i];
      for (i64 at = 0; at < size; at += 64) prefetch(line, at);
    }
  }

  // Spreads the prefetching over a loop, of which `done` is one part in `total`.
  ATTNPIN_INLINE void prefetch_share(Range done, i64 total) const {
    if (count > 0) prefetch_lines({count * done.begin / total, count * done.end / total});
  }
};

inline Lines listed(DType dtype, const char* const* table, i64 count, i64 length, i64 offset = 0) {
  return {dtype, count, length, nullptr, offset, table};
}

inline Lines float_lines(const float* base, i64 count, i64 length, i64 pitch) {
  return {DType::f32, count, length, reinterpret_cast<const char*>(base), 4 * pitch};
}

enum class Words { single, pairs_along_lines, pairs_across_lines };

struct Packed {
  const float* words;
  i64 pitch;
  // For pairs, the least biased exponent among the nonzero elements. Else -1.
  int least_exponent = -1;

  bool pairs() const { return least_exponent >= 0; }
  Packed from(i64 row, i64 column = 0) const {
    return {words + row * pitch + column, pitch, least_exponent};
  }
};

// How lines are packed for their dot products with other lines.
inline Words dot_words(const Context& context, DType dtype) {
  return context.bf16_pairs && dtype == DType::bf16 ? Words::pairs_along_lines : Words::single;
}

// The words in a sum over `depth` elements.
inline i64 word_count(i64 depth, bool pairs) { return pairs ? ceil_div(depth, 2) : depth; }

// A source is `count` lines of `length` words. `get` fills with zeros past a line's end.
template <class T>
struct Singles {
  static constexpr i64 kLinesPerRow = 1;
  Lines lines;
  i64 count = lines.count, length = lines.length;

  template <bool Whole>
  ATTNPIN_INLINE Vec get(i64 i, i64 at) {
    return read(reinterpret_cast<const T*>(lines[i]) + at, Whole ? kLanes : length - at);
  }
  bool whole(i64 at) const { return at + kLanes <= length; }
  int least_exponent() const { return -1; }
};

// The earlier element of a pair takes the high half, which the instruction adds first.
ATTNPIN_INLINE Bits earlier_high(Bits neighbours) {
  return (neighbours << 16) | (neighbours >> 16);
}

// The least biased exponent among the nonzero bfloat16 that it has seen.
class LeastExponent {
 public:
  ATTNPIN_INLINE void see(Bits pairs) {
    const Shorts below = (Shorts(pairs) & 0x7fff) - 1;  // zero wraps to the top
    least_ = below < least_ ? below : least_;
  }

  ATTNPIN_INLINE bool at_least(int exponent) const {
    const auto below = std::uint16_t((exponent << 7) - 1);
    return !any(Ints(least_ < below));
  }

  int value() const {
    std::uint16_t lowest = least_[0];
    for (int i = 1; i < 2 * kLanes; ++i) lowest = least_[i] < lowest ? least_[i] : lowest;
    return (lowest + 1) >> 7;
  }

 private:
  Shorts least_ = Shorts{} + 0x7f7f;
};

template <bool Along>
struct Pairs {
  static constexpr i64 kLinesPerRow = Along ? 1 : 2;
  Lines lines;
  i64 count = word_count(lines.count, !Along), length = word_count(lines.length, Along);
  LeastExponent least{};

  template <bool Whole>
  ATTNPIN_INLINE Vec get(i64 i, i64 at) {
    Bits word;
    if constexpr (Along) {
      const char* from = lines[i] + 4 * at;
      word = Whole ? load<Bits>(from) : load_part<Bits>(from, 2 * lines.length - 4 * at);
      word = earlier_high(word);
    } else {
      const i64 n = Whole ? kLanes : length - at;
      word = Bits(read(reinterpret_cast<const BFloat16*>(lines[2 * i]) + at, n));
      if (2 * i + 1 < lines.count)
        word |= Bits(read(reinterpret_cast<const BFloat16*>(lines[2 * i + 1]) + at, n)) >> 16;
    }
    least.see(word);
    return Vec(word);
  }
  bool whole(i64 at) const { return (at + kLanes) * (Along ? 2 : 1) <= lines.length; }
  int least_exponent() const { return least.value(); }
};

template <class Body>
ATTNPIN_INLINE int with_source(const Lines& lines, Words words, const Body& body) {
  if (words == Words::pairs_along_lines) return body(Pairs<true>{lines});
  if (words == Words::pairs_across_lines) return body(Pairs<false>{lines});
  return with_type(lines.dtype, [&](auto type) { return body(Singles<decltype(type)>{lines}); });
}

// Lines far apart defeat the processor's own prefetching.
constexpr i64 kLinesAhead = 8;

// Line i becomes row i. Rows are padded with zeros to whole vectors.
inline Packed pack(const Lines& lines, Words words, float* to, i64 pitch) {
  return {to, pitch, with_source(lines, words, [to, pitch](auto source) {
            for (i64 i = 0; i < source.count; ++i) {
              float* row = to + i * pitch;
              const i64 ahead = (i + kLinesAhead) * source.kLinesPerRow;
              source.lines.prefetch_lines({ahead, ahead + source.kLinesPerRow});
              i64 at = 0;
              for (; source.whole(at); at += kLanes)
                store(row + at, source.template get<true>(i, at));
              if (at < source.length) store(row + at, source.template get<false>(i, at));
            }
            return source.least_exponent();
          })};
}

// Line i becomes column i. Rows and columns are both padded with zeros to whole vectors.
inline Packed pack_transposed(const Lines& lines, Words words, float* to, i64 pitch) {
  return {to, pitch, with_source(lines, words, [to, pitch](auto source) {
            for (i64 first = 0; first < source.count; first += kLanes)
              for (i64 at = 0; at < source.length; at += kLanes) {
                Vec block[kLanes];
                if (first + kLanes <= source.count && source.whole(at)) {
                  ATTNPIN_UNROLL for (int i = 0; i < kLanes; ++i) {
                    block[i] = source.template get<true>(first + i, at);
                  }
                } else {
                  ATTNPIN_UNROLL for (int i = 0; i < kLanes; ++i) {
                    block[i] = first + i >= source.count ? Vec{}
                               : source.whole(at) ? source.template get<true>(first + i, at)
                                                  : source.template get<false>(first + i, at);
                  }
                }
                transpose(block);
                ATTNPIN_UNROLL for (int i = 0; i < kLanes; ++i) {
                  store(to + (at + i) * pitch + first, block[i]);
                }
              }
            return source.least_exponent();
          })};
}

}  // namespace attnpin::ATTNPIN_ISA
