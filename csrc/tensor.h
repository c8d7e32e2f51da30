// A borrowed view of a tensor's memory. The core never allocates results and never links libtorch.
#pragma once

#include <cstdint>

// For helpers that several instruction sets compile: an out-of-line copy built for AVX-512 could
// be the one that the linker keeps for all.
#define ATTNPIN_INLINE inline __attribute__((always_inline))

namespace attnpin {

using i64 = std::int64_t;

// The codes of kernels/cpu/core.py.
enum class DType { f32, bf16, f16, i32, i64, boolean };

ATTNPIN_INLINE i64 width(DType dtype) {
  switch (dtype) {
    case DType::boolean:
      return 1;
    case DType::bf16:
    case DType::f16:
      return 2;
    case DType::i64:
      return 8;
    default:
      return 4;
  }
}

struct Tensor {
  char* data = nullptr;
  DType dtype = DType::f32;
  int ndim = 0;  // 0 for an absent optional argument
  i64 size[4] = {};
  i64 stride[4] = {};  // in bytes

  ATTNPIN_INLINE explicit operator bool() const { return ndim > 0; }

  template <class T = char>
  ATTNPIN_INLINE T* at(i64 a, i64 b = 0, i64 c = 0, i64 d = 0) const {
    return reinterpret_cast<T*>(data + a * stride[0] + b * stride[1] + c * stride[2] +
                                d * stride[3]);
  }

  ATTNPIN_INLINE i64 index(i64 a, i64 b = 0) const {
    return dtype == DType::i32 ? *at<std::int32_t>(a, b) : *at<i64>(a, b);
  }
};

ATTNPIN_INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
ATTNPIN_INLINE i64 max(i64 a, i64 b) { return a > b ? a : b; }
ATTNPIN_INLINE i64 clamp(i64 x, i64 low, i64 high) { return max(low, min(x, high)); }
ATTNPIN_INLINE constexpr i64 ceil_div(i64 x, i64 step) { return (x + step - 1) / step; }
ATTNPIN_INLINE constexpr i64 round_up(i64 x, i64 step) { return ceil_div(x, step) * step; }

struct Range {
  i64 begin = 0, end = 0;

  ATTNPIN_INLINE i64 size() const { return max(0, end - begin); }
  ATTNPIN_INLINE bool empty() const { return end <= begin; }
  ATTNPIN_INLINE Range within(Range other) const {
    return {max(begin, other.begin), min(end, other.end)};
  }
  // The `index`th run of `length` elements.
  ATTNPIN_INLINE Range piece(i64 index, i64 length) const {
    return {begin + index * length, min(end, begin + (index + 1) * length)};
  }
};

}  // namespace attnpin
