// The arithmetic of one row, shared by prefill, decode and backward.
//
// A row's exact maximum is found first. Its weights, and its values times their weights, are then
// summed in key order, where a key with no weight changes nothing. So the result depends on no
// tile boundary, and hence on no padding, page or cache. Online softmax would depend on them.
#pragma once

#include "../simd/math.h"
#include "head.h"

namespace attnpin::ATTNPIN_ISA {

struct Score {
  Vec value;
  Vec cap_slope;  // the soft cap's derivative
};

// Turns dot products into scores. -inf stands for a hidden key.
struct Scorer {
  float scale, softcap, inverse_cap;
  bool alibi, offsets;
  std::int32_t left, right;

  explicit Scorer(const Head& head)
      : scale(head.call.scale),
        softcap(head.call.softcap),
        inverse_cap(softcap == 0.0f ? 0.0f : 1.0f / softcap),
        alibi(head.call.slopes),
        offsets(head.call.mask || head.call.bias),
        left(std::int32_t(head.left)),
        right(std::int32_t(head.right)) {}

  // If so, a key within reach scores dot * scale.
  bool plain() const { return softcap == 0.0f && !alibi && !offsets; }

  // `distance` is the key's position less the query's. `offset` points into read_offsets' result.
  ATTNPIN_INLINE Score operator()(Vec dot, Ints distance, Vec slope, const float* offset) const {
    Score score{dot * scale, splat(1.0f)};
    if (softcap != 0.0f) {
      const Vec t = tanh(score.value * inverse_cap);
      score = {t * softcap, fma(-t, t, splat(1.0f))};
    }
    if (alibi) score.value = fma(-slope, abs(__builtin_convertvector(distance, Vec)), score.value);
    if (offsets) {
      const Vec added = load(offset);
      score.value = added == -kInfinity ? added : score.value + added;
    }
    score.value = distance > right ? splat(-kInfinity) : score.value;
    score.value = distance < -left ? splat(-kInfinity) : score.value;
    return score;
  }
};

// A row's bias for `keys`, with -inf where its mask hides one, padded to whole vectors.
inline void read_offsets(const Head& head, const Row& row, Range keys, float* to) {
  const Tensor &bias = head.call.bias, &mask = head.call.mask;
  const i64 count = keys.size(), first = head.key_slot(keys.begin);
  const bool adjacent = head.key_slot(keys.end - 1) - first == count - 1;
  if (bias && adjacent && bias.stride[3] == width(bias.dtype)) {
    const char* from = bias.at(row.batch, row.head, row.slot, first);
    for (i64 j = 0; j < count; j += kLanes) store(to + j, read(bias.dtype, from, j, count - j));
  } else {
    for (i64 j = 0; j < count; j += kLanes) store(to + j, Vec{});
    for (i64 j = 0; bias && j < count; ++j) {
      const char* from = bias.at(row.batch, row.head, row.slot, head.key_slot(keys.begin + j));
      to[j] = read(bias.dtype, from, 0, 1)[0];
    }
  }
  if (!mask) return;
  const char* visible = mask.at(row.batch, row.head, row.slot);
  i64 j = 0;
  for (; adjacent && mask.stride[3] == 1 && j + kLanes <= count; j += kLanes)
    store(to + j, read_flags(visible + first + j) ? load(to + j) : splat(-kInfinity));
  for (; j < count; ++j)
    if (!visible[head.key_slot(keys.begin + j) * mask.stride[3]]) to[j] = -kInfinity;
}

// Weights below e^-70 count as zero. That keeps their products clear of subnormals, which some
// processors handle a hundred times more slowly.
ATTNPIN_INLINE Vec weight(Vec score, Vec top) { return exp(score - top, -70.0f); }

inline float sink(const Attention& call, const Row& row) {
  return call.sinks ? *call.sinks.at<float>(row.head) : -kInfinity;
}

// What a row's scores are measured from.
inline float top_score(const Attention& call, const Row& row, float largest) {
  const float top = sink(call, row) > largest ? sink(call, row) : largest;
  return top == -kInfinity ? 0.0f : top;
}

// Writes a row's results from its sums. Returns false if a value that isn't finite may have come
// in through a key with no weight, in which case the row must be summed again without those keys.
inline bool finish_row(const Attention& call, const Row& row, float top, float weight_sum,
                       const float* value_sums) {
  const bool saw_keys = weight_sum != 0.0f;
  const float total =
      call.sinks ? weight_sum + weight(splat(sink(call, row)), splat(top))[0] : weight_sum;
  char* out = call.out.at(row.batch, row.slot, row.head);
  Ints spoiled{};
  for (i64 at = 0, length = call.out.size[3]; at < length; at += kLanes) {
    // Adding zero turns -0 into +0: a sum of -0 survives or not by how many hidden keys follow.
    const Vec value = saw_keys ? (load(value_sums + at) + 0.0f) / total : Vec{};
    spoiled |= ~is_finite(value);
    write(call.out.dtype, out, at, value, length - at);
  }
  if (call.lse)
    *call.lse.at<float>(row.batch, row.head, row.slot) =
        total == 0.0f ? -kInfinity : top + log(splat(total))[0];
  if (call.statistics) {
    *call.statistics.at<float>(row.batch, row.head, row.slot, 0) = top;
    *call.statistics.at<float>(row.batch, row.head, row.slot, 1) = saw_keys ? 1.0f / total : 0.0f;
  }
  return !any(spoiled) || total != total;
}

}  // namespace attnpin::ATTNPIN_ISA
