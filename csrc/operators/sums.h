// Gradients added as integers, which have no order. Each term is first rounded to the grid.
#pragma once

#include "matmul.h"
#include "rows.h"

namespace attnpin::ATTNPIN_ISA {

// STEP and RUN of kernels/primitives.py.
constexpr float kStepsInOne = 0x1p46f;
constexpr i64 kRun = 256;

// Reports, when it ends, whether any term or sum left the range in which two can always be added.
class Adder {
 public:
  explicit Adder(const Tensor& spoiled) : spoiled_(spoiled.at<std::int32_t>(0)) {}
  Adder(const Adder&) = delete;

  ~Adder() {
    bool spoiled = any(unfit_);
    for (int i = 0; i < kLanes / 2; ++i) spoiled |= i64(outside_[i]) < 0;
    if (spoiled) __atomic_store_n(spoiled_, 1, __ATOMIC_RELAXED);
  }

  ATTNPIN_INLINE void add(i64* sums, Vec terms, i64 count) {
    if (count >= kLanes) return add_all(sums, terms);
    i64 some[kLanes] = {};
    std::memcpy(some, sums, count * sizeof(i64));
    add_all(some, lane_numbers() < int(count) ? terms : Vec{});
    std::memcpy(sums, some, count * sizeof(i64));
  }

 private:
  ATTNPIN_INLINE void add_all(i64* sums, Vec terms) {
    const Vec steps = terms * kStepsInOne;
    const Ints fits = abs(steps) < 0x1p62f;
    unfit_ |= ~fits;
    Longs halves[2];
    nearest_integers(fits ? steps : Vec{}, halves);
    ATTNPIN_UNROLL for (int h = 0; h < 2; ++h) {
      const Longs total = load<Longs>(sums + h * kLanes / 2) + halves[h];
      outside_ |= total + (std::uint64_t{1} << 62);
      store(sums + h * kLanes / 2, total);
    }
  }

  std::int32_t* spoiled_;
  Ints unfit_{};
  Longs outside_{};  // in the sign bits
};

inline Factor columns_of(const Tensor& x, Range rows) {
  return {x.dtype, x.at(rows.begin), x.size[1], rows.size(), width(x.dtype), x.stride[0]};
}

inline void add_products(const Context& context, const ProductSums& call) {
  const i64 groups = call.sums.size[0], m = call.sums.size[1], n = call.sums.size[2];
  if (m == 0 || n == 0) return;
  const bool pairs = context.bf16_pairs && call.a.dtype == DType::bf16;
  // A block's sums stay in cache while the runs pass over it.
  const i64 height = piece_length(m, BlockProduct::kSmallCache ? 96 : 192, kTileRows, 1);
  const i64 down = ceil_div(m, height);
  const i64 length = piece_length(n, BlockProduct::kMostLanes, kTileWidth,
                                  groups * down < context.threads ? context.threads : 1);
  const i64 across = ceil_div(n, length);
  parallel_for(context.threads, groups * down * across, [&](i64 task) {
    const i64 group = task / (down * across), end = call.ends.index(group);
    const Range rows = Range{0, m}.piece(task / across % down, height);
    const Range lanes = Range{0, n}.piece(task % across, length);
    Adder adder(call.spoiled);
    for (Range run{0, group ? call.ends.index(group - 1) : 0}; run.end < end;) {
      run.begin = run.end;
      const i64 number = call.places.index(run.begin) / kRun;
      while (run.end < end && call.places.index(run.end) / kRun == number) ++run.end;
      const Factor a = columns_of(call.a, run), b = columns_of(call.b, run);
      const BlockProduct block(a, rows, b, lanes, pairs);
      for (i64 r = 0; r < rows.size(); ++r) {
        i64* sums = call.sums.at<i64>(group, rows.begin + r, lanes.begin);
        const float* terms = block.sums() + r * block.pitch();
        for (i64 at = 0; at < lanes.size(); at += kLanes) {
          prefetch(reinterpret_cast<const char*>(sums + at), 2 * call.sums.stride[1]);
          prefetch(reinterpret_cast<const char*>(sums + at), 2 * call.sums.stride[1] + 64);
          adder.add(sums + at, load(terms + at), lanes.size() - at);
        }
      }
    }
  });
}

inline void add_rows(const Context& context, const RowSums& call) {
  const i64 rows = call.terms.size[0], n = call.terms.size[1];
  if (n == 0) return;
  const i64 length = piece_length(n, 2048, kLanes, rows * n < (1 << 15) ? 1 : context.threads);
  parallel_for(context.threads, ceil_div(n, length), [&](i64 task) {
    const Range strip = Range{0, n}.piece(task, length);
    Adder adder(call.spoiled);
    for (i64 r = 0; r < rows; ++r) {
      i64* sums = call.sums.at<i64>(call.targets ? call.targets.index(r) : 0);
      const AnyRow terms(call.terms, r), factors(call.factors, r);
      for (i64 at = strip.begin; at < strip.end; at += kLanes) {
        Vec term = terms.get(at, strip.end - at);
        if (call.factors) term *= factors.get(at, strip.end - at);
        adder.add(sums + at, term, strip.end - at);
      }
    }
  });
}

}  // namespace attnpin::ATTNPIN_ISA
