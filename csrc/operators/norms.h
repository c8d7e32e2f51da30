// RMS norm and layer norm, and their gradients.
#pragma once

#include "matmul.h"
#include "rows.h"

namespace attnpin::ATTNPIN_ISA {

struct Moments {
  float mean, inverse;  // of the deviation

  ATTNPIN_INLINE Vec unit(Vec x) const { return (x - mean) * inverse; }
};

template <class T>
ATTNPIN_INLINE Moments moments_of(const T* row, const Norm& call) {
  const i64 length = call.x.size[1];
  const auto element = [&](i64 at, i64 count) { return read(row + at, count); };
  const float mean = call.center ? sum_row(length, element) / float(length) : 0.0f;
  const float squares = sum_row(length, [&](i64 at, i64 count) {
    const Vec x = element(at, count) - mean;
    return x * x;
  });
  return {mean, 1.0f / __builtin_sqrtf(squares / float(length) + call.eps)};
}

ATTNPIN_INLINE Vec weighted(Vec x, const Norm& call, i64 at, i64 count) {
  if (!call.weight) return x;
  return x * (read(call.weight.dtype, call.weight.data, at, count) + call.weight_offset);
}

// Given terms, first writes their sum to x.
inline void norm(const Context& context, const Norm& arguments, const Tensor& first,
                 const Tensor& second, const Tensor& out) {
  const i64 length = arguments.x.size[1];
  if (length == 0) return;  // however many rows there are
  each_row(context, arguments.x, [&](i64 r, const auto* row) {
    const Norm call = arguments;
    if (first) {
      const AnyRow a(first, r), b(second, r), sum(call.x, r);
      for (i64 at = 0; at < length; at += kLanes)
        sum.set(at, a.get(at, length - at) + b.get(at, length - at), length - at);
    }
    const Moments moments = moments_of(row, call);
    const AnyRow to(out, r);
    for (i64 at = 0; at < length; at += kLanes) {
      const i64 count = length - at;
      Vec y = weighted(moments.unit(read(row + at, count)), call, at, count);
      if (call.bias) y += read(call.bias.dtype, call.bias.data, at, count);
      to.set(at, y, count);
    }
  });
}

// Sums `grad` over the rows, times their unit rows if there are `moments`. The order is that of
// a product with a row of ones.
inline void sum_columns(const Context& context, const Tensor& x, const Tensor& grad,
                        const Moments* moments, const Tensor& out) {
  constexpr i64 kStrip = 256;
  const Range rows{0, x.size[0]}, columns{0, x.size[1]};
  const i64 chunks = ceil_div(rows.end, kChunk), strips = ceil_div(columns.end, kStrip);
  const i64 pitch = round_up(columns.end, kLanes);
  const Scratch chains(chunks * pitch);
  parallel_for(context.threads, chunks * strips, [&](i64 task) {
    const Range chunk = rows.piece(task / strips, kChunk);
    const Range strip = columns.piece(task % strips, kStrip);
    float* sums = chains.data() + task / strips * pitch;
    for (i64 at = strip.begin; at < strip.end; at += kLanes) store(sums + at, Vec{});
    for (i64 r = chunk.begin; r < chunk.end; ++r) {
      const AnyRow given(grad, r), row(x, r);
      for (i64 at = strip.begin; at < strip.end; at += kLanes) {
        Vec term = given.get(at, strip.end - at);
        if (moments) term *= moments[r].unit(row.get(at, strip.end - at));
        store(sums + at, load(sums + at) + term);
      }
    }
  });
  const KernelScope scope;
  for (i64 at = 0; at < columns.end; at += kLanes) {
    Vec total{};
    for (i64 c = 0; c < chunks; ++c) total += load(chains.data() + c * pitch + at);
    write(out.dtype, out.data, at, total, columns.end - at);
  }
}

inline void norm_backward(const Context& context, const Norm& arguments,
                          const NormGradients& grad) {
  const i64 length = arguments.x.size[1];
  if (length == 0) return;
  const Scratch kept(arguments.x.size[0], sizeof(Moments));
  each_row(context, arguments.x, [&](i64 r, const auto* row) {
    const Norm call = arguments;
    const Moments moments = kept.data<Moments>()[r] = moments_of(row, call);
    const AnyRow given(grad.out, r), carried(grad.carried, r), to(grad.x, r);
    const auto unit = [&](i64 at, i64 count) { return moments.unit(read(row + at, count)); };
    const auto dunit = [&](i64 at, i64 count) {
      return weighted(given.get(at, count), call, at, count);
    };
    const auto both = [&](i64 at, i64 count) { return dunit(at, count) * unit(at, count); };
    const float along = sum_row(length, both) / float(length);
    const float mean = call.center ? sum_row(length, dunit) / float(length) : 0.0f;
    for (i64 at = 0; at < length; at += kLanes) {
      const i64 count = length - at;
      const Vec dx = (dunit(at, count) - unit(at, count) * along - mean) * moments.inverse;
      to.set(at, grad.carried ? rounded(to.dtype, dx) + carried.get(at, count) : dx, count);
    }
  });
  if (grad.weight) sum_columns(context, arguments.x, grad.out, kept.data<Moments>(), grad.weight);
  if (grad.bias) sum_columns(context, arguments.x, grad.out, nullptr, grad.bias);
}

}  // namespace attnpin::ATTNPIN_ISA
