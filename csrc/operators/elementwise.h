// torch's smallest operators, for a replay to run without going back to Python. Each result is one
// float32 operation, rounded to its dtype, as torch's is. They run on the caller's thread and in
// its floating-point mode, as torch's do at these sizes.
#pragma once

#include "../simd/vector.h"

namespace attnpin::ATTNPIN_ISA {

template <Arithmetic Kind>
ATTNPIN_INLINE Vec combine(Vec a, Vec b) {
  if (Kind == Arithmetic::add) return a + b;
  if (Kind == Arithmetic::subtract) return a - b;
  if (Kind == Arithmetic::multiply) return a * b;
  return Kind == Arithmetic::negate ? -a : a;
}

template <Arithmetic Kind>
void combine_rows(const Elementwise& call) {
  const Tensor a = call.a, b = call.b ? call.b : call.a, out = call.out;
  const i64 length = out.size[3];
  for (i64 i = 0; i < a.size[0]; ++i)
    for (i64 j = 0; j < out.size[1]; ++j)
      for (i64 k = 0; k < out.size[2]; ++k) {
        const char *x = a.at(i, j, k), *y = b.at(i, j, k);
        char* to = out.at(call.places ? call.places.index(i) : i, j, k);
        if (Kind == Arithmetic::copy && a.dtype == out.dtype) {
          std::memcpy(to, x, length * width(out.dtype));
          continue;
        }
        for (i64 at = 0; at < length; at += kLanes) {
          const i64 count = length - at;
          write(out.dtype, to, at,
                combine<Kind>(read(a.dtype, x, at, count), read(b.dtype, y, at, count)), count);
        }
      }
}

inline void elementwise(const Elementwise& call) {
  with_constant<int(Arithmetic::multiply) + 1>(int(call.kind) + 1, [&](auto number) {
    combine_rows<Arithmetic(decltype(number)::value - 1)>(call);
  });
}

}  // namespace attnpin::ATTNPIN_ISA
