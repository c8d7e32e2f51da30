// Products of a few float32 rows with a large operand that is read once, where it lies. They
// form the same chains as multiply.h, so a row gets the same bits alone as among many.
#pragma once

#include "multiply.h"

namespace attnpin::ATTNPIN_ISA {

// Up to this many rows, streaming beats packing.
constexpr int kFewRows = 8;
// How many lines dot_lines takes at once.
constexpr int kDotLines = 16;

// Lines in memory that a loop will want soon, fetched a little at a time while it works.
class Upcoming {
 public:
  explicit Upcoming(const Lines& lines) : lines_(lines), bytes_(lines.bytes()) {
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

// In place of lines to come: each line's memory runs on into that of the next call's.
struct Onward {
  static constexpr int kBytesAhead = 384;
};

// dot_lines takes its rows this many words of each at a time, so that one register finds them all.
constexpr i64 kTurn = 32;

// With PairStep, x is in pairs, and false means that the lines held a number too small for it.
template <class T, int Rows, class Step, class Next>
__attribute__((noinline)) bool dot_lines_as(Packed x, const Lines& lines, i64 chunk, float* out,
                                            i64 out_pitch, const Next& next) {
  constexpr bool kOnward = std::is_same_v<Next, Onward>;
  constexpr bool kSingles = std::is_same_v<Step, SingleStep>;
  // bfloat16 is transposed two elements at a time.
  constexpr bool kPaired = std::is_same_v<T, BFloat16>;
  constexpr int kStep = kPaired ? 2 * kLanes : kLanes,
                kCacheLines = kLanes * kStep * sizeof(T) / 64;
  // A row or two leave the processor waiting on their chains, unless several vectors take turns.
  constexpr int kVectors = Rows <= 2 ? kDotLines / kLanes : 1;
  const T* all_lines[kDotLines];
  for (int i = 0; i < kDotLines; ++i)
    all_lines[i] = reinterpret_cast<const T*>(lines[min(i, lines.count - 1)]);
  [[maybe_unused]] std::conditional_t<kOnward, Onward, Upcoming> upcoming(next);
  LeastExponent least;

  const auto add_column = [&](Vec* sums, Bits bits, const float* x_words,
                              int i) __attribute__((always_inline)) {
    if constexpr (!kOnward)
      if (i % 2 == 0 && i < kCacheLines) upcoming.template fetch<2>();
    const auto add = [&](Bits column, const float* words) __attribute__((always_inline)) {
      ATTNPIN_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r] = Step::add(splat_word(words + r * kTurn), Vec(column), sums[r]);
      }
    };
    if constexpr (!kSingles) {
      least.see(bits);
      add(earlier_high(bits), x_words + i);
    } else if constexpr (kPaired) {
      add(bits << 16, x_words + 2 * i);
      add(bits & 0xffff0000u, x_words + 2 * i + 1);
    } else {
      add(bits, x_words + i);
    }
  };

  const auto step = [&](Vec* sums, const T* const* line, i64 at,
                        auto whole) __attribute__((always_inline)) {
    const std::uint64_t word = kSingles ? at : at / 2;
    const float* x_words = x.words + word / kTurn * kTurn * Rows + word % kTurn;
    if (kOnward && at * sizeof(T) % 64 == 0) {
      ATTNPIN_UNROLL for (int i = 0; i < kLanes; ++i) {
        prefetch<3>(reinterpret_cast<const char*>(line[i] + at), Onward::kBytesAhead);
      }
    }
    const i64 count = whole ? kStep : lines.length - at;
    Vec block[kLanes];
    ATTNPIN_UNROLL for (int i = 0; i < kLanes; ++i) {
      if constexpr (kPaired)
        block[i] = whole ? load(line[i] + at) : load_part<Vec>(line[i] + at, 2 * count);
      else
        block[i] = read(line[i] + at, count);
    }
    transpose(block);
    if constexpr (whole) {
      ATTNPIN_UNROLL for (int i = 0; i < kLanes; ++i) add_column(sums, Bits(block[i]), x_words, i);
    } else {
      for (int i = 0; i < kLanes; ++i) add_column(sums, Bits(block[i]), x_words, i);
    }
  };

  for (i64 first = 0; first < lines.count; first += kVectors * kLanes)
    for (i64 begin = 0; begin < lines.length; begin += chunk) {
      Vec sums[kVectors][Rows];
      const auto steps = [&](i64 at, auto whole) __attribute__((always_inline)) {
        ATTNPIN_UNROLL for (int v = 0; v < kVectors; ++v) {
          step(sums[v], all_lines + first + v * kLanes, at, whole);
        }
      };
      ATTNPIN_UNROLL for (int i = 0; i < kVectors * Rows; ++i) sums[i / Rows][i % Rows] = Vec{};
      const i64 end = min(begin + chunk, lines.length);
      i64 at = begin;
      for (; at + kStep <= end; at += kStep) steps(at, std::true_type{});
      if (at < end) steps(at, std::false_type{});
      ATTNPIN_UNROLL for (int i = 0; i < kVectors * Rows; ++i) {
        const Vec sum = sums[i / Rows][i % Rows];
        float* cell = out + i % Rows * out_pitch + first + i / Rows * kLanes;
        store(cell, begin == 0 ? sum : load(cell) + sum);
      }
    }
  return kSingles || least.at_least(least_partner(x.least_exponent));
}

// The rows that dot_lines takes: as float32, and in pairs too if the processor is faster so.
struct FewRows {
  i64 count;
  Packed singles, pairs;

  static i64 scratch_size(i64 count, i64 length) { return 2 * count * round_up(length, kTurn); }

  // pack(pairs, to, pitch) packs the rows one after another, in either form.
  template <class Pack>
  static FewRows of(i64 count, i64 length, bool pairs, float* to, const Pack& pack) {
    const i64 pitch = round_up(length, kTurn);
    const Scratch plain(round_up(count, kLanes) * pitch);
    const auto in_turns = [&](bool paired, float* words) {
      const Packed rows = pack(paired, plain.data(), pitch);
      const i64 filled = word_count(length, paired);
      for (i64 r = 0; r < count; ++r)
        for (i64 at = 0; at < pitch; at += kLanes)
          store(words + at / kTurn * kTurn * count + r * kTurn + at % kTurn,
                at < filled ? load(rows.words + r * pitch + at) : Vec{});
      return Packed{words, kTurn, rows.least_exponent};
    };
    return {count, in_turns(false, to), pairs ? in_turns(true, to + count * pitch) : Packed{}};
  }

  static FewRows of(const Lines& rows, Words words, float* to) {
    return of(rows.count, rows.length, words != Words::single, to,
              [&](bool paired, float* plain, i64 pitch) {
                return pack(rows, paired ? words : Words::single, plain, pitch);
              });
  }
};

// out[r][i] = x[r] . lines[i], for up to kFewRows rows and kDotLines lines; `out` needs room for
// that many. A new chain starts every `chunk` elements, and the chains' sums are added in order.
template <class Next>
void dot_lines(const FewRows& x, const Lines& lines, i64 chunk, float* out, i64 out_pitch,
               const Next& next) {
  with_constant<kFewRows>(x.count, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value;
#if defined(ATTNPIN_AVX512)
    if (x.pairs.least_exponent > 0 &&
        dot_lines_as<BFloat16, kRows, PairStep>(x.pairs, lines, chunk, out, out_pitch, next))
      return;
#endif
    with_type(lines.dtype, [&](auto type) {
      dot_lines_as<decltype(type), kRows, SingleStep>(x.singles, lines, chunk, out, out_pitch,
                                                      next);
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

// Lines that lie `stride` bytes on from each other, each set with its own rows of weights and sums.
struct Sets {
  i64 count = 1, stride = 0;
};

template <class T, int Rows>
void weigh_lines_as(Packed weights, Lines lines, float* sums, i64 pitch, const Lines& next,
                    Sets sets) {
  // As many accumulators as fit beside the values and a weight.
  constexpr int kVectors = kTileVectors == 4 ? (Rows <= 6 ? 4 : 2)
                           : Rows <= 2       ? 4
                           : Rows <= 6       ? 2
                                             : 1;
  Upcoming upcoming(next);
  for (i64 set = 0; set < sets.count; ++set) {
    i64 at = 0;
    for (; at + kVectors * kLanes <= lines.length; at += kVectors * kLanes)
      weigh_columns<T, Rows, kVectors, true>(weights, lines, at, sums + at, pitch, upcoming);
    for (; at < lines.length; at += kLanes)
      weigh_columns<T, Rows, 1, false>(weights, lines, at, sums + at, pitch, upcoming);
    weights = weights.from(Rows), sums += Rows * pitch, lines = lines.shifted(sets.stride);
  }
}

// Continues sums[r] += weights[r][j] * lines[j] over the lines, for up to kFewRows rows.
inline void weigh_lines(Packed weights, i64 rows, const Lines& lines, float* sums, i64 pitch,
                        const Lines& next, Sets sets = {}) {
  with_type(lines.dtype, [&](auto type) {
    with_constant<kFewRows>(rows, [&](auto r) {
      weigh_lines_as<decltype(type), decltype(r)::value>(weights, lines, sums, pitch, next, sets);
    });
  });
}

}  // namespace attnpin::ATTNPIN_ISA
