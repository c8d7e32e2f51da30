// Rotary embedding. Each product is rounded to the result's dtype, and then their sum.
#pragma once

#include "rows.h"

namespace attnpin::ATTNPIN_ISA {

inline void rotate_heads(const Rotation& call, const Tensor& x, const Tensor& out, i64 b, i64 s) {
  const i64 half = call.span / 2, length = x.size[3];
  const i64 second = call.cos.size[2] - half;  // 0 if both halves share their angles
  const i64 entry = call.cos.size[0] == 1 ? 0 : b;
  const AnyRow cos(call.cos, entry, s), sin(call.sin, entry, s);
  for (i64 at = 0; at < half; at += kLanes) {
    const i64 count = half - at;
    const Vec low_cos = cos.get(at, count), high_cos = cos.get(second + at, count);
    const Vec low_sin = -sin.get(at, count), high_sin = sin.get(second + at, count);
    const Vec into_low = call.transposed ? high_sin : low_sin;
    const Vec into_high = call.transposed ? low_sin : high_sin;
    for (i64 h = 0; h < x.size[1]; ++h) {
      const AnyRow from(x, b, h, s), to(out, b, h, s);
      const Vec low = from.get(at, count), high = from.get(half + at, count);
      to.set(at, rounded(to.dtype, low * low_cos) + rounded(to.dtype, high * into_low), count);
      to.set(half + at, rounded(to.dtype, high * high_cos) + rounded(to.dtype, low * into_high),
             count);
    }
  }
  for (i64 at = call.span; at < length; at += kLanes)
    for (i64 h = 0; h < x.size[1]; ++h)
      AnyRow(out, b, h, s).set(at, AnyRow(x, b, h, s).get(at, length - at), length - at);
}

inline void rotate(const Context& context, const Rotation& call) {
  const i64 slots = call.q.size[2], length = (call.q.size[1] + call.k.size[1]) * call.q.size[3];
  if (length == 0) return;
  each_row_number(context, call.q.size[0] * slots, length, [&](i64 token) {
    rotate_heads(call, call.q, call.q_out, token / slots, token % slots);
    rotate_heads(call, call.k, call.k_out, token / slots, token % slots);
  });
}

}  // namespace attnpin::ATTNPIN_ISA
