// Elementary functions from basic arithmetic alone, since math libraries differ between machines.
// Polynomials are minimax fits in relative error.
#pragma once

#include "vector.h"

namespace attnpin::ATTNPIN_ISA {

// Highest power first.
template <class... Rest>
ATTNPIN_INLINE Vec polynomial(Vec x, float leading, Rest... rest) {
  Vec sum = splat(leading);
  ((sum = fma(sum, x, splat(rest))), ...);
  return sum;
}

constexpr float kLn2 = 0.693147182f;

// e^x for x <= 88, exactly 1 at 0, and exactly 0 below `floor`.
ATTNPIN_INLINE Vec exp(Vec x, float floor = -87.0f) {
  // The sum's low bits hold the nearest integer to x / ln 2, plus the exponent bias.
  constexpr float kRounder = 0x1.8p23f + 127.0f;
  const Vec rounded = fma(x, splat(1.44269504f), splat(kRounder)), n = rounded - kRounder;
  const Vec r = fma(n, splat(-kLn2), x);
  const Vec near_one = polynomial(r, 0.0013814558f, 0.00836873613f, 0.041668389f, 0.166665211f,
                                  0.49999994f, 1.0f, 1.0f);
  return x < floor ? Vec{} : near_one * Vec(Bits(rounded) << 23);
}

// log(1 + x) for -0.3 <= x <= 1, from the series of 2 atanh(x / (2 + x)).
ATTNPIN_INLINE Vec log1p(Vec x) {
  const Vec s = x / (x + 2.0f), z = s * s;
  const Vec tail =
      polynomial(z, 2.0f / 15, 2.0f / 13, 2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3);
  return fma(s * z, tail, s + s);
}

// For x that is positive and normal, or NaN.
ATTNPIN_INLINE Vec log(Vec x) {
  constexpr std::uint32_t kRootHalf = 0x3f3504f3;
  const Ints exponent = Ints(Bits(x) - kRootHalf) >> 23;
  const Vec mantissa = Vec(Bits(x) - (Bits(exponent) << 23));
  const Vec n = __builtin_convertvector(exponent, Vec);
  return x == x ? fma(n, splat(kLn2), log1p(mantissa - 1.0f)) : x;
}

ATTNPIN_INLINE Vec tanh(Vec x) {
  const Vec size = abs(x), z = x * x, e = exp(size * -2.0f);
  const Vec tail =
      polynomial(z, -0.00628246693f, 0.021077754f, -0.0538538583f, 0.133326024f, -0.333333194f);
  const Vec positive = size < 0.55f ? fma(size * z, tail, size) : (1.0f - e) / (1.0f + e);
  return Vec(Bits(positive) | (Bits(x) & 0x80000000u));
}

// sigmoid(x) and sigmoid(-x), each without cancellation.
struct Sigmoids {
  Vec of_x, of_minus_x;
};

ATTNPIN_INLINE Sigmoids sigmoids(Vec x) {
  const Vec e = exp(-abs(x)), large = 1.0f / (1.0f + e), small = e * large;
  return {x < 0.0f ? small : large, x < 0.0f ? large : small};
}

struct Gaussian {
  Vec cdf, density;
};

ATTNPIN_INLINE Gaussian gaussian(Vec x) {
  const Vec bell = exp(x * x * -0.5f), t = 1.0f / fma(abs(x), splat(0.25f), splat(1.0f));
  const Vec tail =
      bell * t *
      polynomial(t, 0.0262956712f, -0.155637473f, 0.302078277f, -0.212750539f, 0.206698358f,
                 0.0307582691f, 0.104321986f, 0.0984327719f, 0.099802658f);
  return {x < 0.0f ? tail : 1.0f - tail, bell * 0.39894228f};
}

// Sums term(at, count) over a row. Element i always joins partial sum i mod 32 and the partial
// sums fold in a fixed tree, so neither the lane count nor trailing zeros change the result.
template <class Term>
ATTNPIN_INLINE float sum_row(i64 length, const Term& term) {
  constexpr int kPartials = 32, kVectors = kPartials / kLanes;
  Vec sums[kVectors] = {};
  i64 at = 0;
  for (; at + kPartials <= length; at += kPartials) {
    ATTNPIN_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += term(at + v * kLanes, kLanes);
  }
  for (int v = 0; at < length; ++v, at += kLanes) {
    const int count = int(min(kLanes, length - at));
    sums[v] += lane_numbers() < count ? term(at, count) : Vec{};
  }
  float partials[kPartials];
  std::memcpy(partials, sums, sizeof partials);
  ATTNPIN_UNROLL for (int half = kPartials / 2; half > 0; half /= 2) {
    ATTNPIN_UNROLL for (int i = 0; i < half; ++i) partials[i] += partials[i + half];
  }
  return partials[0];
}

ATTNPIN_INLINE float largest_lane(Vec x) {
  float best = x[0];
  for (int i = 1; i < kLanes; ++i) best = x[i] > best ? x[i] : best;
  return best;
}

}  // namespace attnpin::ATTNPIN_ISA
