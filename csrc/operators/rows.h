// Operators that reduce along rows. A row is never split between threads.
#pragma once

#include "../simd/math.h"

namespace attnpin::ATTNPIN_ISA {

// One row of a tensor whose dtype is known only at run time.
struct AnyRow {
  DType dtype;
  char* data;

  ATTNPIN_INLINE AnyRow(const Tensor& x, i64 a, i64 b = 0, i64 c = 0)
      : dtype(x.dtype), data(x.at(a, b, c)) {}
  ATTNPIN_INLINE Vec get(i64 at, i64 count) const { return read(dtype, data, at, count); }
  ATTNPIN_INLINE void set(i64 at, Vec x, i64 count) const { write(dtype, data, at, x, count); }
};

template <class Body>
void each_row_number(const Context& context, i64 rows, i64 length, const Body& body) {
  const i64 share = ceil_div(1 << 15, max(1, length));
  parallel_for(context.threads, ceil_div(rows, share), [&](i64 task) {
    const Range some = Range{0, rows}.piece(task, share);
    for (i64 r = some.begin; r < some.end; ++r) body(r);
  });
}

// Calls body(row number, the row's elements as their own type) for each row of x.
template <class Body>
void each_row(const Context& context, const Tensor& x, const Body& body) {
  with_type(x.dtype, [&](auto type) {
    each_row_number(context, x.size[0], x.size[1],
                    [&](i64 r) { body(r, x.at<const decltype(type)>(r)); });
  });
}

inline void row_sum(const Context& context, const Tensor& x, const Tensor& out) {
  each_row(context, x, [&](i64 r, const auto* row) {
    *out.at<float>(r) =
        sum_row(x.size[1], [&](i64 at, i64 count) { return read(row + at, count); });
  });
}

template <class T>
ATTNPIN_INLINE Vec tempered(const T* logits, i64 count, float temperature) {
  const Vec x = read(logits, count);
  return temperature == 1.0f ? x : x / temperature;
}

inline void logprobs(const Context& context, const Logprobs& call, const Tensor& out) {
  const i64 length = call.logits.size[1];
  const float temperature = call.temperature;
  each_row(context, call.logits, [&](i64 r, const auto* row) {
    Vec largest = splat(-kInfinity);
    i64 at = 0;
    for (; at + kLanes <= length; at += kLanes) largest = larger(read(row + at), largest);
    for (; at < length; ++at) largest = larger(splat(read(row + at, 1)[0]), largest);
    const float top = largest_lane(largest) / temperature;
    const float log_sum = log(splat(sum_row(length, [&](i64 at, i64 count) {
      return exp(tempered(row + at, count, temperature) - top);
    })))[0];
    const i64 token = clamp(call.tokens.index(r), 0, length - 1);
    *out.at<float>(r) = (tempered(row + token, 1, temperature)[0] - top) - log_sum;
    *call.statistics.at<float>(r, 0) = top;
    *call.statistics.at<float>(r, 1) = log_sum;
  });
}

inline void logprobs_backward(const Context& context, const Logprobs& call, const Tensor& grad,
                              const Tensor& out) {
  const i64 length = call.logits.size[1];
  const float temperature = call.temperature;
  each_row(context, call.logits, [&](i64 r, const auto* row) {
    const float top = *call.statistics.at<float>(r, 0), log_sum = *call.statistics.at<float>(r, 1);
    const float factor = *grad.at<float>(r) / temperature;
    const i64 token = call.tokens.index(r);
    auto* to = out.at<std::decay_t<decltype(*row)>>(r);
    for (i64 at = 0; at < length; at += kLanes) {
      const Vec chosen = lane_numbers() == int(clamp(token - at, -1, kLanes)) ? splat(1.0f) : Vec{};
      const Vec probability = exp(tempered(row + at, length - at, temperature) - top - log_sum);
      write(to + at, (chosen - probability) * factor, length - at);
    }
  });
}

}  // namespace attnpin::ATTNPIN_ISA
