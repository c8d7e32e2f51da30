// Rows of float32 in scratch memory, padded so that loops over them need no tail.
#pragma once

#include "../simd/math.h"

namespace attnpin::ATTNPIN_ISA {

// Below this many multiply-adds, waking other threads costs more than it saves.
inline int threads_for(const Context& context, double work) {
  return work < double(1 << 16) ? 1 : context.threads;
}

// Fills up to `padded` with zeros.
inline void read_row(DType dtype, const char* from, i64 length, float* to, i64 padded) {
  with_type(dtype, [&](auto type) {
    const auto* row = reinterpret_cast<const decltype(type)*>(from);
    i64 at = 0;
    for (; at < length; at += kLanes) store(to + at, read(row + at, length - at));
    for (; at < padded; at += kLanes) store(to + at, Vec{});
  });
}

inline void write_row(DType dtype, char* to, i64 length, const float* from) {
  with_type(dtype, [&](auto type) {
    auto* row = reinterpret_cast<decltype(type)*>(to);
    for (i64 at = 0; at < length; at += kLanes) write(row + at, load(from + at), length - at);
  });
}

// Tokens lie too far apart in memory for the processor to guess the next.
ATTNPIN_INLINE void prefetch_row(DType dtype, const char* row, i64 length) {
  for (i64 offset = 0; offset < length * width(dtype); offset += 64) prefetch(row, offset);
}

inline float dot(const float* a, const float* b, i64 length) {
  return sum_row(length, [&](i64 at, i64) { return load(a + at) * load(b + at); });
}

class Rows {
 public:
  Rows(i64 count, i64 padded) : memory_(count * padded), padded_(padded) {}

  ATTNPIN_INLINE float* operator[](i64 row) const { return memory_.data() + row * padded_; }

 private:
  const Scratch memory_;
  const i64 padded_;
};

}  // namespace attnpin::ATTNPIN_ISA
