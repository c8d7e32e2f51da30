// The forward pass of the gated delta rule and of Mamba-2, token after token.
//
// A column of the state depends on no other, so a strip of columns stays in the first-level cache
// while a chunk of tokens passes through it. Lanes run across columns and each sum is one chain
// over the rows, so neither the width of a strip nor where a chunk starts changes any bits.
#pragma once

#include "rows.h"

namespace attnpin::ATTNPIN_ISA {

constexpr int kStripVectors = kLanes == 16 ? 2 : 4, kStrip = kStripVectors * kLanes;
constexpr i64 kChunkTokens = 64;
// A smaller decay counts as zero. It would only fill the state with slow subnormal numbers.
constexpr float kLowestLogDecay = -60.0f;
constexpr float kNormEpsilon = 1e-6f;

#define ATTNPIN_EACH_VECTOR(j) ATTNPIN_UNROLL for (int j = 0; j < kStripVectors; ++j)

// One row's part of a strip.
struct Piece {
  Vec at[kStripVectors] = {};

  Piece() = default;
  ATTNPIN_INLINE explicit Piece(const float* from) {
    ATTNPIN_EACH_VECTOR(j) at[j] = load(from + j * kLanes);
  }
  ATTNPIN_INLINE void put(float* to) const { ATTNPIN_EACH_VECTOR(j) store(to + j * kLanes, at[j]); }
};

// Sums factors[i] times row i of a strip.
ATTNPIN_INLINE Piece project(const float* strip, i64 rows, const float* factors) {
  Piece sum;
  for (i64 i = 0; i < rows; ++i, strip += kStrip) {
    const Vec factor = splat(factors[i]);
    ATTNPIN_EACH_VECTOR(j) sum.at[j] = fma(factor, load(strip + j * kLanes), sum.at[j]);
  }
  return sum;
}

// One head of one document. In scratch memory, its state lies strip after strip.
struct Recurrence {
  const Scan& call;
  const Document& document;
  const i64 head;
  const i64 rows = call.k.size[3], columns = call.v.size[3];
  const i64 padded_rows = round_up(rows, kStrip), padded_columns = round_up(columns, kStrip);

  Range all_columns() const { return {0, columns}; }
  i64 state_size() const { return padded_rows * padded_columns; }

  // Zeros if `place` is -1.
  void read_state(const Tensor& states, i64 place, Range some, float* state) const {
    if (place < 0 || rows < padded_rows || columns < padded_columns)
      std::memset(state + some.begin * padded_rows, 0,
                  round_up(some.size(), kStrip) * padded_rows * sizeof(float));
    each_vector(states, place, some, state,
                [](const float* held, float* ours, i64 count) { store(ours, read(held, count)); });
  }

  void write_state(const Tensor& states, i64 place, Range some, float* state) const {
    each_vector(states, place, some, state,
                [](float* held, const float* ours, i64 count) { write(held, load(ours), count); });
  }

 private:
  template <class Body>
  ATTNPIN_INLINE void each_vector(const Tensor& states, i64 place, Range some, float* state,
                                  const Body& body) const {
    if (place < 0) return;
    const i64 stride = states.stride[2], height = padded_rows, end = some.end;
    char* row = states.at(place, head);
    for (i64 left = rows; left > 0; --left, row += stride, state += kStrip)
      for (i64 at = some.begin; at < end; at += kStrip) {
        float *held = reinterpret_cast<float*>(row) + at, *ours = state + at * height;
        if (at + kStrip <= end) {
          ATTNPIN_EACH_VECTOR(j) body(held + j * kLanes, ours + j * kLanes, kLanes);
        } else {
          for (i64 j = 0; at + j < end; j += kLanes) body(held + j, ours + j, end - at - j);
        }
      }
  }
};

// The factors of up to kChunkTokens tokens, in float32.
class Chunk {
 public:
  explicit Chunk(const Recurrence& of)
      : q(kChunkTokens, of.padded_rows),
        k(kChunkTokens, of.padded_rows),
        decay(kChunkTokens, of.padded_rows),
        decayed_k(kChunkTokens, of.padded_rows),
        of_(of) {}

  void read(Range some, bool with_q) {
    const Scan& call = of_.call;
    const i64 batch = of_.document.batch, group = of_.head / (call.v.size[2] / call.k.size[2]);
    tokens = of_.document.tokens + some.begin, count = some.size();
    for (i64 t = 0; t < count; ++t) {
      if (with_q) q_inverse[t] = read_unit(call.q, batch, t, group, q[t]);
      k_inverse[t] = read_unit(call.k, batch, t, group, k[t]);
      beta[t] = *call.beta.at<float>(batch, tokens[t], of_.head);
      const float* g = call.g.at<float>(batch, tokens[t], of_.head);
      Vec factor = decay_of(splat(*g));
      for (i64 at = 0; at < of_.padded_rows; at += kLanes) {
        if (call.g.size[3] > 1 && at < of_.rows)
          factor = decay_of(ATTNPIN_ISA::read(g + at, of_.rows - at));
        store(decay[t] + at, factor);
        if (call.delta) store(decayed_k[t] + at, factor * load(k[t] + at));
      }
    }
  }

  // From a tensor of v's shape, into rows that are padded_columns apart.
  void read_values(const Tensor& x, float* to) const {
    for (i64 t = 0; t < count; ++t, to += of_.padded_columns) {
      prefetch_row(x.dtype, x.at(of_.document.batch, soon(t), of_.head), of_.columns);
      read_row(x.dtype, x.at(of_.document.batch, tokens[t], of_.head), of_.columns, to,
               of_.padded_columns);
    }
  }

  const Rows q, k, decay, decayed_k;
  float beta[kChunkTokens], q_inverse[kChunkTokens],
      k_inverse[kChunkTokens];  // the last two: 1 / length
  const std::int32_t* tokens = nullptr;
  i64 count = 0;

 private:
  ATTNPIN_INLINE static Vec decay_of(Vec g) {
    return g > 88.0f ? splat(kInfinity) : exp(g, kLowestLogDecay);
  }

  ATTNPIN_INLINE i64 soon(i64 t) const { return tokens[min(t + 4, count - 1)]; }

  float read_unit(const Tensor& x, i64 batch, i64 t, i64 group, float* to) const {
    prefetch_row(x.dtype, x.at(batch, soon(t), group), of_.rows);
    read_row(x.dtype, x.at(batch, tokens[t], group), of_.rows, to, of_.padded_rows);
    if (!of_.call.normalize) return 1.0f;
    const float inverse = 1.0f / __builtin_sqrtf(dot(to, to, of_.rows) + kNormEpsilon);
    for (i64 at = 0; at < of_.rows; at += kLanes) store(to + at, load(to + at) * inverse);
    return inverse;
  }

  const Recurrence& of_;
};

// Takes one strip through a chunk. `values` holds v and is left holding v - r. The pass that
// updates the state for one token also sums the next token's r.
template <bool Delta, bool Outputs>
void advance_strip(const Recurrence& of, const Chunk& chunk, float* strip, float* values,
                   float* out) {
  const i64 rows = of.rows;
  Piece recalled = Delta ? project(strip, rows, chunk.decayed_k[0]) : Piece();
  for (i64 t = 0; t < chunk.count; ++t) {
    Piece update(values + t * of.padded_columns), sum;
    if (Delta) {
      ATTNPIN_EACH_VECTOR(j) update.at[j] -= recalled.at[j];
      update.put(values + t * of.padded_columns);
      recalled = Piece();
    }
    ATTNPIN_EACH_VECTOR(j) update.at[j] *= chunk.beta[t];
    const float *q = chunk.q[t], *k = chunk.k[t], *decay = chunk.decay[t];
    const float* next = chunk.decayed_k[min(t + 1, chunk.count - 1)];
    float* row = strip;
    for (i64 i = 0; i < rows; ++i, row += kStrip) {
      const Vec decay_i = splat(decay[i]), k_i = splat(k[i]);
      const Vec q_i = Outputs ? splat(q[i]) : Vec{}, next_i = Delta ? splat(next[i]) : Vec{};
      ATTNPIN_EACH_VECTOR(j) {
        const Vec state = fma(k_i, update.at[j], load(row + j * kLanes) * decay_i);
        store(row + j * kLanes, state);
        if (Outputs) sum.at[j] = fma(q_i, state, sum.at[j]);
        if (Delta) recalled.at[j] = fma(next_i, state, recalled.at[j]);
      }
    }
    if (Outputs) sum.put(out + t * of.padded_columns);
  }
}

template <bool Outputs>
void advance(const Recurrence& of, const Chunk& chunk, Range columns, float* state, float* values,
             float* out) {
  const auto each = of.call.delta ? advance_strip<true, Outputs> : advance_strip<false, Outputs>;
  for (i64 at = columns.begin; at < columns.end; at += kStrip)
    each(of, chunk, state + at * of.padded_rows, values + at, Outputs ? out + at : nullptr);
}

inline void scan_columns(const Recurrence& of, Range columns, const Tensor& out,
                         const Tensor& final) {
  const Scan& call = of.call;
  const Range all{0, of.document.count};
  const i64 batch = of.document.batch;
  Chunk chunk(of);
  const Rows values(kChunkTokens, of.padded_columns), sums(kChunkTokens, of.padded_columns);
  const Scratch state(of.state_size());
  of.read_state(call.initial, of.document.initial, columns, state.data());
  for (i64 number = 0; number * kChunkTokens < all.end; ++number) {
    chunk.read(all.piece(number, kChunkTokens), true);
    chunk.read_values(call.v, values[0]);
    advance<true>(of, chunk, columns, state.data(), values[0], sums[0]);
    for (i64 t = 0; t < chunk.count; ++t) {
      const char* v = call.v.at(batch, chunk.tokens[t], of.head);
      char* to = out.at(batch, chunk.tokens[t], of.head);
      for (i64 at = columns.begin; at < columns.end; at += kLanes) {
        Vec y = load(sums[t] + at) * call.scale;
        if (call.skip)
          y = fma(splat(*call.skip.at<float>(of.head)), read(call.v.dtype, v, at, of.columns - at),
                  y);
        write(out.dtype, to, at, y, of.columns - at);
      }
    }
  }
  of.write_state(final, of.document.final, columns, state.data());
}

inline int scan_threads(const Context& context, const Scan& call, const Documents& documents) {
  return threads_for(context, 3.0 * double(documents.tokens + documents.count) *
                                  double(call.v.size[2] * call.v.size[3]) * double(call.k.size[3]));
}

inline void scan(const Context& context, const Scan& call, const Documents& documents,
                 const Tensor& out, const Tensor& final) {
  const int threads = scan_threads(context, call, documents);
  const i64 heads = call.v.size[2], strips = ceil_div(call.v.size[3], kStrip);
  // A head is split only if threads would be idle, since each part reads q and k again.
  const i64 width = ceil_div(strips, ceil_div(threads, max(1, documents.count * heads))) * kStrip;
  const i64 parts = ceil_div(call.v.size[3], width);
  parallel_for(threads, documents.count * heads * parts, [&](i64 task) {
    const Recurrence of{call, documents.list[task / parts / heads], task / parts % heads};
    scan_columns(of, of.all_columns().piece(task % parts, width), out, final);
  });
}

}  // namespace attnpin::ATTNPIN_ISA
