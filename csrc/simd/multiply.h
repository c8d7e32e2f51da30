// Matrix products of packed operands.
//
// Every output of every product in the core is one chain of fused multiply-adds in ascending
// order. Lanes only ever run across outputs, so tile shapes, lane counts and threads can't change
// any bits. Splitting a chain into partial sums would.
#pragma once

#include "pack.h"

namespace attnpin::ATTNPIN_ISA {

struct SingleStep {
  static ATTNPIN_INLINE Vec add(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
};

struct UnpackedPairStep {
  static ATTNPIN_INLINE Vec add(Vec a, Vec b, Vec sum) {
    sum = fma(Vec(Bits(a) & 0xffff0000u), Vec(Bits(b) & 0xffff0000u), sum);
    return fma(Vec(Bits(a) << 16), Vec(Bits(b) << 16), sum);
  }
};

#if defined(ATTNPIN_AVX512)
// Equal to UnpackedPairStep, except that it flushes subnormals.
struct PairStep {
  static ATTNPIN_INLINE Vec add(Vec a, Vec b, Vec sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

// With a factor of at least this exponent, every product is a multiple of 2^-126, hence every sum
// too, and none is subnormal.
inline int least_partner(int exponent) {
  constexpr int kBias = 127, kFractionBits = 7;
  return int(max(1, 2 * (kBias + kFractionBits) - 126 - exponent));
}

// A word of either kind in every lane, with its bits untouched.
ATTNPIN_INLINE Vec splat_word(const float* word) { return Vec(Bits{} + load<std::uint32_t>(word)); }

// What to do with the values already in the result.
enum class Into { overwrite, continue_chain, add_sum };

// Memory to prefetch, `step` bytes further for each term. Only from inside the loop can the
// reading of a matrix that isn't in cache overlap all of the arithmetic.
struct Fetch {
  const char* from = nullptr;
  i64 step = 0;
};

struct Tile {
  float* c;
  i64 c_pitch;
  const float* a;
  i64 a_row, a_step;
  const float* b;
  i64 b_step, depth;
  Into into;
  Fetch fetch;
};

template <class Step, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Tile& tile) {
  const i64 c_pitch = tile.c_pitch, a_row = tile.a_row, a_step = tile.a_step, b_step = tile.b_step;
  const float *a = tile.a, *b = tile.b;
  float* const c = tile.c;
  Vec sums[Rows][Vectors];
  const auto each = [&](const auto& body) __attribute__((always_inline)) {
    float* row = c;
    ATTNPIN_UNROLL for (int r = 0; r < Rows; ++r) {
      asm volatile("" : "+r"(row));  // or GCC works out every cell's address first, and spills them
      ATTNPIN_UNROLL for (int v = 0; v < Vectors; ++v) body(sums[r][v], row + v * kLanes);
      row += c_pitch;
    }
  };
  if (tile.into == Into::continue_chain)
    each([](Vec& sum, float* cell) { sum = load(cell); });
  else
    each([](Vec& sum, float*) { sum = Vec{}; });
  const i64 depth = tile.depth;
  if (depth < 1) __builtin_unreachable();
  const char* const fetch = tile.fetch.from ? tile.fetch.from : reinterpret_cast<const char*>(c);
  for (i64 t = 0, fetched = 0, step = tile.fetch.step; t < depth; ++t, fetched += step) {
    prefetch(fetch, fetched);
    Vec lanes[Vectors];
    ATTNPIN_UNROLL for (int v = 0; v < Vectors; ++v) lanes[v] = load(b + v * kLanes);
    ATTNPIN_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec word = splat_word(a + r * a_row);
      ATTNPIN_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = Step::add(word, lanes[v], sums[r][v]);
      }
    }
    a += a_step, b += b_step;
  }
  if (tile.into == Into::add_sum)
    each([](Vec& sum, float* cell) { store(cell, load(cell) + sum); });
  else
    each([](Vec& sum, float* cell) { store(cell, sum); });
}

template <class Step>
void multiply_tiles(const Tile& whole, i64 rows, i64 columns) {
  Tile tile = whole;
  for (i64 column = 0; column < columns; column += kTileWidth)
    for (i64 row = 0; row < rows; row += kTileRows) {
      tile.c = whole.c + row * whole.c_pitch + column;
      tile.a = whole.a + row * whole.a_row;
      tile.b = whole.b + column;
      with_constant<kTileRows>(rows - row, [&](auto r) {
        with_constant<kTileVectors>(ceil_div(columns - column, kLanes), [&](auto v) {
          multiply_tile<Step, decltype(r)::value, decltype(v)::value>(tile);
        });
      });
      if (tile.fetch.from) tile.fetch.from += tile.fetch.step * tile.depth;
    }
}

struct Shape {
  i64 rows, columns, depth;  // depth in words, at least 1; columns are rounded up to whole vectors
};

// Spreads the prefetching of `bytes` over a product of this shape.
inline Fetch fetch_during(Shape shape, const char* from, i64 bytes) {
  const i64 steps =
      ceil_div(shape.rows, kTileRows) * ceil_div(shape.columns, kTileWidth) * shape.depth;
  return {from, ceil_div(bytes, steps)};
}

// c = a @ b
inline void multiply(float* c, i64 c_pitch, Packed a, Packed b, Shape shape, Into into,
                     Fetch fetch = {}) {
  const Tile tile{c, c_pitch, a.words, a.pitch, 1, b.words, b.pitch, shape.depth, into, fetch};
#if defined(ATTNPIN_AVX512)
  if (a.least_exponent > 0 && b.least_exponent >= least_partner(a.least_exponent))
    return multiply_tiles<PairStep>(tile, shape.rows, shape.columns);
  if (a.pairs()) return multiply_tiles<UnpackedPairStep>(tile, shape.rows, shape.columns);
#endif
  multiply_tiles<SingleStep>(tile, shape.rows, shape.columns);
}

// c = a.T @ b, for float32 words.
inline void multiply_transposed(float* c, i64 c_pitch, Packed a, Packed b, Shape shape, Into into,
                                Fetch fetch) {
  const Tile tile{c, c_pitch, a.words, 1, a.pitch, b.words, b.pitch, shape.depth, into, fetch};
  multiply_tiles<SingleStep>(tile, shape.rows, shape.columns);
}

}  // namespace attnpin::ATTNPIN_ISA
