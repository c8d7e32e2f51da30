// Activations and their gradients. The last partial vector takes the same path as the others.
#pragma once

#include "rows.h"

namespace attnpin::ATTNPIN_ISA {

struct Activated {
  Vec value, slope;
};

template <Activation Kind>
ATTNPIN_INLINE Activated activate(Vec x) {
  if constexpr (Kind == Activation::gelu) {
    const Gaussian normal = gaussian(x);
    return {x * normal.cdf, fma(x, normal.density, normal.cdf)};
  } else if constexpr (Kind == Activation::gelu_tanh) {
    // (1 + tanh u) / 2 is sigmoid(2u).
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
    const Sigmoids s = sigmoids(x * polynomial(x * x, kCubic, kLinear));
    const Vec inner_slope = polynomial(x * x, 3.0f * kCubic, kLinear);
    const Vec bend = x * s.of_x * s.of_minus_x;  // zero long before inner_slope overflows
    return {x * s.of_x, bend == 0.0f ? s.of_x : fma(bend, inner_slope, s.of_x)};
  } else {
    const Sigmoids s = sigmoids(x);
    if (Kind == Activation::silu) return {x * s.of_x, fma(x * s.of_x, s.of_minus_x, s.of_x)};
    if (Kind == Activation::sigmoid) return {s.of_x, s.of_x * s.of_minus_x};
    return {larger(x, Vec{}) + log1p(exp(-abs(x))), s.of_x};
  }
}

template <Activation Kind, class T>
void activate_all(const T* x, const T* grad, T* out, Range some) {
  if (grad) {
    for (i64 at = some.begin; at < some.end; at += kLanes) {
      const i64 count = some.end - at;
      write(out + at, activate<Kind>(read(x + at, count)).slope * read(grad + at, count), count);
    }
    return;
  }
  for (i64 at = some.begin; at < some.end; at += kLanes)
    write(out + at, activate<Kind>(read(x + at, some.end - at)).value, some.end - at);
}

inline void activation(const Context& context, Activation kind, const Tensor& x, const Tensor& grad,
                       const Tensor& out) {
  constexpr i64 kShare = 1 << 14;
  parallel_for(context.threads, ceil_div(x.size[0], kShare), [&](i64 task) {
    with_type(x.dtype, [&](auto type) {
      using T = decltype(type);
      with_constant<int(Activation::softplus) + 1>(int(kind) + 1, [&](auto number) {
        activate_all<Activation(decltype(number)::value - 1)>(
            x.at<const T>(0), grad ? grad.at<const T>(0) : nullptr, out.at<T>(0),
            Range{0, x.size[0]}.piece(task, kShare));
      });
    });
  });
}

// Rounds after the activation and after each product, as separate operators do.
template <Activation Kind>
void gate_row(const Gated& call, i64 r) {
  const i64 length = call.gate.size[1];
  const AnyRow gate(call.gate, r), up(call.up, r), out(call.out, r);
  const AnyRow dgate(call.dgate, r), dup(call.dup, r);
  if (!call.dgate) {
    for (i64 at = 0; at < length; at += kLanes) {
      const i64 count = length - at;
      const Vec value = rounded(gate.dtype, activate<Kind>(gate.get(at, count)).value);
      out.set(at, value * up.get(at, count), count);
    }
    return;
  }
  for (i64 at = 0; at < length; at += kLanes) {
    const i64 count = length - at;
    const Activated gated = activate<Kind>(gate.get(at, count));
    const Vec grad = out.get(at, count);
    dgate.set(at, gated.slope * rounded(gate.dtype, grad * up.get(at, count)), count);
    dup.set(at, grad * rounded(gate.dtype, gated.value), count);
  }
}

inline void gated(const Context& context, Activation kind, const Gated& call) {
  if (call.gate.size[1] == 0) return;
  with_constant<int(Activation::softplus) + 1>(int(kind) + 1, [&](auto number) {
    each_row_number(context, call.gate.size[0], call.gate.size[1],
                    [&](i64 r) { gate_row<Activation(decltype(number)::value - 1)>(call, r); });
  });
}

}  // namespace attnpin::ATTNPIN_ISA
