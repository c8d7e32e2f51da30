// Routing tokens to experts, and moving their rows there and back.
#pragma once

#include "rows.h"

namespace attnpin::ATTNPIN_ISA {

inline void route(const Context& context, const Routing& call) {
  const i64 experts = call.chances.size[1], choices = call.chosen.size[1];
  each_row_number(context, call.chances.size[0], experts * choices, [&](i64 t) {
    float* chances = call.chances.at<float>(t);
    const auto chance = [&](i64 at, i64 count) { return read(chances + at, count); };
    const float total = sum_row(experts, chance);
    for (i64 at = 0; at < experts; at += kLanes)
      write(chances + at, chance(at, experts - at) / total, experts - at);
    // Ties go to the earlier expert. One NaN has made all of them NaN, which is a tie too.
    const Scratch taken(experts, 1), picked(choices);
    std::memset(taken.data<char>(), 0, experts);
    for (i64 c = 0; c < choices; ++c) {
      i64 best = -1;
      for (i64 x = 0; x < experts; ++x)
        if (!taken.data<char>()[x] && (best < 0 || chances[x] > chances[best])) best = x;
      taken.data<char>()[best] = 1;
      *call.chosen.at<i64>(t, c) = best;
      picked.data()[c] = chances[best];
    }
    const auto weight = [&](i64 at, i64 count) { return read(picked.data() + at, count); };
    const float divisor = call.normalize ? sum_row(choices, weight) : 1.0f;
    for (i64 at = 0; at < choices; at += kLanes)
      AnyRow(call.weights, t).set(at, weight(at, choices - at) / divisor, choices - at);
  });
}

// `call.weights` holds their gradient.
inline void route_backward(const Context& context, const Routing& call, const Tensor& out) {
  const i64 experts = call.chances.size[1], choices = call.chosen.size[1];
  each_row_number(context, call.chances.size[0], experts, [&](i64 t) {
    const float* chances = call.chances.at<float>(t);
    const auto given = [&](i64 c) { return AnyRow(call.weights, t).get(c, 1)[0]; };
    float total = 0.0f, along = 0.0f;
    for (i64 c = 0; c < choices; ++c) {
      const float chance = chances[call.chosen.index(t, c)];
      total += chance, along += chance * given(c);
    }
    // Normalised weights are a softmax of the chosen logits alone.
    const float divisor = call.normalize ? total : 1.0f, mean = along / divisor;
    const AnyRow to(out, t);
    for (i64 at = 0; at < experts; at += kLanes)
      to.set(at, call.normalize ? Vec{} : read(chances + at, experts - at) * -mean, experts - at);
    for (i64 c = 0; c < choices; ++c) {
      const i64 x = call.chosen.index(t, c);
      to.set(x, splat(chances[x] / divisor * (given(c) - mean)), 1);
    }
  });
}

// A stable counting sort.
inline void sort_choices(const Tensor& chosen, const Tensor& places, const Tensor& ends) {
  const i64 experts = ends.size[0];
  const KernelScope scope;
  const Scratch counters(experts + 2, sizeof(i64));
  i64* starts = counters.data<i64>();
  std::memset(starts, 0, (experts + 2) * sizeof(i64));
  const auto group = [&](i64 r) { return clamp(chosen.index(r), 0, experts); };
  for (i64 r = 0; r < chosen.size[0]; ++r) ++starts[group(r) + 1];
  for (i64 x = 0; x < experts; ++x)
    *ends.at<std::int32_t>(x) = std::int32_t(starts[x + 1] += starts[x]);
  for (i64 r = 0; r < chosen.size[0]; ++r) *places.at<i64>(r) = starts[group(r)]++;
}

ATTNPIN_INLINE float weight_of(const Choices& call, i64 t, i64 c) {
  return call.weights ? AnyRow(call.weights, t).get(c, 1)[0] : 1.0f;
}

inline void combine_choices(const Context& context, const Choices& call) {
  const i64 length = call.tokens.size[1], choices = call.places.size[1];
  each_row_number(context, call.tokens.size[0], length * choices, [&](i64 t) {
    const Scratch sums(round_up(length, kLanes));
    for (i64 c = 0; c < choices; ++c) {
      const AnyRow row(call.rows, call.places.index(t, c));
      const float weight = weight_of(call, t, c);
      for (i64 at = 0; at < length; at += kLanes) {
        const Vec term = row.get(at, length - at) * weight;
        store(sums.data() + at, c == 0 ? term : load(sums.data() + at) + term);
      }
    }
    for (i64 at = 0; at < length; at += kLanes)
      AnyRow(call.tokens, t).set(at, load(sums.data() + at), length - at);
  });
}

// With `others`, also gives each token's product with each of its rows among those.
inline void spread_choices(const Context& context, const Choices& call, const Tensor& others,
                           const Tensor& dots) {
  const i64 length = call.tokens.size[1], choices = call.places.size[1];
  each_row_number(context, call.tokens.size[0], length * choices, [&](i64 t) {
    const AnyRow token(call.tokens, t);
    for (i64 c = 0; c < choices; ++c) {
      const AnyRow to(call.rows, call.places.index(t, c)), other(others, call.places.index(t, c));
      const float weight = weight_of(call, t, c);
      for (i64 at = 0; at < length; at += kLanes)
        to.set(at, token.get(at, length - at) * weight, length - at);
      if (!others) continue;
      const auto term = [&](i64 at, i64 count) {
        return token.get(at, count) * other.get(at, count);
      };
      AnyRow(dots, t).set(c, splat(sum_row(length, term)), 1);
    }
  });
}

}  // namespace attnpin::ATTNPIN_ISA
