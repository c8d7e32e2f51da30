// Loops that measure the processor itself.
#pragma once

#include "../simd/multiply.h"

namespace attnpin::ATTNPIN_ISA {

inline double spin_fma(const Context& context, i64 rounds) {
  constexpr int kChains = kTileRows * kTileVectors;
  parallel_for(context.threads, context.threads, [&](i64 thread) {
    const Vec factor = splat(1e-6f * float(thread + 1));
    Vec sums[kChains];
    ATTNPIN_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = splat(float(i));
    for (i64 round = 0; round < rounds; ++round) {
      ATTNPIN_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = fma(factor, factor, sums[i]);
    }
    ATTNPIN_UNROLL for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
    volatile float used = sums[0][0];
    static_cast<void>(used);
  });
  return 2.0 * kChains * kLanes * double(rounds) * context.threads;
}

inline float read_memory(const Context& context, const Tensor& x) {
  // Several streams at once keep more reads in flight than one does.
  constexpr int kStreams = 4;
  const i64 length = x.size[0] / (context.threads * kStreams) / kLanes * kLanes;
  const Scratch totals(context.threads);
  parallel_for(context.threads, context.threads, [&](i64 thread) {
    const float* first = x.at<float>(thread * kStreams * length);
    Vec sums[kStreams] = {};
    for (i64 at = 0; at < length; at += kLanes) {
      ATTNPIN_UNROLL for (int s = 0; s < kStreams; ++s) sums[s] += load(first + s * length + at);
    }
    float total = 0.0f;
    for (const Vec& sum : sums)
      for (int i = 0; i < kLanes; ++i) total += sum[i];
    totals.data()[thread] = total;
  });
  float total = 0.0f;
  for (int thread = 0; thread < context.threads; ++thread) total += totals.data()[thread];
  return total;
}

inline bool pairs_are_exact() {
#if defined(ATTNPIN_AVX512)
  const KernelScope scope;
  Bits state = Bits(lane_numbers()) * 2654435761u + 1u;
  // Two bfloat16 of either sign, each between 2^-15 and 2.
  const auto random_pair = [&] {
    state ^= state << 13, state ^= state >> 17, state ^= state << 5;
    return Vec((state & 0x87ff87ffu) | 0x38003800u);
  };
  for (int trial = 0; trial < 256; ++trial) {
    const Vec a = random_pair(), b = random_pair(), sum = random_pair();
    if (any(PairStep::add(a, b, sum) != UnpackedPairStep::add(a, b, sum))) return false;
  }
  return true;
#else
  return false;
#endif
}

}  // namespace attnpin::ATTNPIN_ISA
