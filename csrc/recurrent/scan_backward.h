// The scan's gradients. The forward pass saves nothing: each head runs it again, and keeps its
// state at the start of each chunk. No state is ever kept for a single token.
//
// For one token, Z is the decayed state before its update u = beta (v - r), and F is the gradient
// that later tokens give the state after it. With do the output's gradient, times the scale:
//
//   du = F^T k + (q . k) do      dr = -beta du          earlier F = decay (F + q do^T + k dr^T)
//   dq = Z do + (u . do) k       dk = F u + Z dr + (u . do) q
//
// du sums over the state's rows and the others over its columns. To keep each sum one chain with
// lanes across outputs, the others are taken from transposed copies of F and Z.
#pragma once

#include "scan.h"

namespace attnpin::ATTNPIN_ISA {

class ScanBackward {
 public:
  // The `first` head of those that share a gradient of q and k writes it. The others add to it.
  ScanBackward(const Recurrence& of, const ScanGradients& grad, i64 part, bool first)
      : of_(of), call_(of.call), grad_(grad), part_(part), first_(first) {}

  void run() {
    const Range all{0, of_.document.count}, columns = of_.all_columns();
    const i64 chunks = ceil_div(all.end, kChunkTokens), size = of_.state_size();
    const Rows states(max(1, chunks), size), errors(all.end, of_.padded_columns);
    of_.read_state(call_.initial, of_.document.initial, columns, states[0]);
    for (i64 number = 0; number < chunks; ++number) {
      float* state = number + 1 < chunks ? states[number + 1] : future_[0];
      std::memcpy(state, states[number], size * sizeof(float));
      chunk_.read(all.piece(number, kChunkTokens), false);
      chunk_.read_values(call_.v, errors[number * kChunkTokens]);
      advance<false>(of_, chunk_, columns, state, errors[number * kChunkTokens], nullptr);
    }
    of_.read_state(grad_.final, of_.document.final, columns, future_[0]);
    for (i64 number = chunks - 1; number >= 0; --number) {
      chunk_.read(all.piece(number, kChunkTokens), true);
      if (call_.delta)
        take_chunk<true>(states[number], errors[number * kChunkTokens]);
      else
        take_chunk<false>(states[number], errors[number * kChunkTokens]);
    }
    of_.write_state(grad_.initial, of_.document.initial, columns, future_[0]);
  }

 private:
  template <bool Delta>
  void take_chunk(const float* state, const float* errors) {
    chunk_.read_values(grad_.out, dout_[0]);
    for (i64 t = 0; t < chunk_.count; ++t) {
      overlap_[t] = dot(chunk_.q[t], chunk_.k[t], of_.rows);
      for (i64 at = 0; at < of_.padded_columns; at += kLanes) {
        store(dout_[t] + at, load(dout_[t] + at) * call_.scale);
        store(update_[t] + at, load(errors + t * of_.padded_columns + at) * chunk_.beta[t]);
      }
    }
    drop_subnormals(future_[0]);
    transpose_state(future_[0], future_transposed_[0]);
    transpose_state(state, state_transposed_[0]);
    for (i64 at = 0; at < of_.columns; at += kStrip) sum_du<Delta>(at);
    for (i64 at = 0; at < of_.rows; at += kStrip) {
      sum_future_dk<Delta>(at);
      start_dg(at);
      sum_past<Delta>(at);
    }
    for (i64 t = 0; t < chunk_.count; ++t) {
      finish_values(t, errors + t * of_.padded_columns);
      finish_decay(t);
      finish_keys(t);
    }
  }

  // Over tokens with no loss, F decays to subnormal numbers and stays there, which is slow.
  void drop_subnormals(float* state) const {
    for (i64 at = 0, size = of_.state_size(); at < size; at += kLanes) {
      const Vec x = load(state + at);
      store(state + at, abs(x) < 0x1p-126f ? Vec{} : x);
    }
  }

  void transpose_state(const float* from, float* to) const {
    const i64 rows = of_.padded_rows, columns = of_.padded_columns;
    for (i64 c = 0; c < columns; c += kLanes)
      for (i64 r = 0; r < rows; r += kLanes) {
        const float* source = from + (c - c % kStrip) * rows + r * kStrip + c % kStrip;
        float* target = to + (r - r % kStrip) * columns + c * kStrip + r % kStrip;
        Vec block[kLanes];
        ATTNPIN_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = load(source + i * kStrip);
        transpose(block);
        ATTNPIN_UNROLL for (int i = 0; i < kLanes; ++i) store(target + i * kStrip, block[i]);
      }
  }

  // Takes a strip of F back through the chunk.
  template <bool Delta>
  __attribute__((noinline)) void sum_du(i64 at) {
    const i64 rows = of_.rows;
    float* strip = future_[0] + at * of_.padded_rows;
    Piece du = project(strip, rows, chunk_.k[chunk_.count - 1]);
    for (i64 t = chunk_.count - 1; t >= 0; --t) {
      const Piece dout(dout_[t] + at);
      Piece dr;
      ATTNPIN_EACH_VECTOR(j) {
        du.at[j] = fma(splat(overlap_[t]), dout.at[j], du.at[j]);
        dr.at[j] = du.at[j] * -chunk_.beta[t];
      }
      du.put(du_[t] + at), dr.put(dr_[t] + at);
      du = Piece();
      const float *q = chunk_.q[t], *k = chunk_.k[t], *decay = chunk_.decay[t];
      const float* earlier = chunk_.k[max(t - 1, 0)];
      float* row = strip;
      for (i64 i = 0; i < rows; ++i, row += kStrip) {
        const Vec q_i = splat(q[i]), k_i = splat(k[i]);
        const Vec decay_i = splat(decay[i]), earlier_i = splat(earlier[i]);
        ATTNPIN_EACH_VECTOR(j) {
          Vec future = fma(q_i, dout.at[j], load(row + j * kLanes));
          if (Delta) future = fma(k_i, dr.at[j], future);
          future *= decay_i;
          store(row + j * kLanes, future);
          du.at[j] = fma(earlier_i, future, du.at[j]);
        }
      }
    }
  }

  // The same for a strip of F's transpose, which gives F u.
  template <bool Delta>
  __attribute__((noinline)) void sum_future_dk(i64 at) {
    const i64 columns = of_.columns;
    for (i64 t = chunk_.count - 1; t >= 0; --t) {
      const Piece q(chunk_.q[t] + at), k(chunk_.k[t] + at), decay(chunk_.decay[t] + at);
      const float *update = update_[t], *dout = dout_[t], *dr = dr_[t];
      Piece dk;
      float* row = future_transposed_[0] + at * of_.padded_columns;
      for (i64 c = 0; c < columns; ++c, row += kStrip) {
        const Vec update_c = splat(update[c]), dout_c = splat(dout[c]), dr_c = splat(dr[c]);
        ATTNPIN_EACH_VECTOR(j) {
          Vec future = load(row + j * kLanes);
          dk.at[j] = fma(update_c, future, dk.at[j]);
          future = fma(q.at[j], dout_c, future);
          if (Delta) future = fma(k.at[j], dr_c, future);
          store(row + j * kLanes, future * decay.at[j]);
        }
      }
      dk.put(future_dk_[t] + at);
    }
  }

  // The first token's dg is the sum of F times the state, both as they are before the chunk.
  void start_dg(i64 at) {
    const float* future = future_transposed_[0] + at * of_.padded_columns;
    const float* state = state_transposed_[0] + at * of_.padded_columns;
    Piece sum;
    for (i64 c = 0; c < of_.columns; ++c) {
      const Piece a(future + c * kStrip), b(state + c * kStrip);
      ATTNPIN_EACH_VECTOR(j) sum.at[j] = fma(a.at[j], b.at[j], sum.at[j]);
    }
    sum.put(dg_[0] + at);
  }

  // Takes a strip of the state's transpose forward through the chunk, for Z do and Z dr.
  template <bool Delta>
  __attribute__((noinline)) void sum_past(i64 at) {
    const i64 columns = of_.columns;
    for (i64 t = 0; t < chunk_.count; ++t) {
      const Piece k(chunk_.k[t] + at), decay(chunk_.decay[t] + at);
      const float *update = update_[t], *dout = dout_[t], *dr = dr_[t];
      Piece dq, dk;
      float* row = state_transposed_[0] + at * of_.padded_columns;
      for (i64 c = 0; c < columns; ++c, row += kStrip) {
        const Vec update_c = splat(update[c]), dout_c = splat(dout[c]), dr_c = splat(dr[c]);
        ATTNPIN_EACH_VECTOR(j) {
          const Vec decayed = load(row + j * kLanes) * decay.at[j];
          dq.at[j] = fma(dout_c, decayed, dq.at[j]);
          if (Delta) dk.at[j] = fma(dr_c, decayed, dk.at[j]);
          store(row + j * kLanes, fma(k.at[j], update_c, decayed));
        }
      }
      dq.put(dq_[t] + at), dk.put(dk_[t] + at);
    }
  }

  void finish_values(i64 t, const float* error) {
    const i64 batch = of_.document.batch, token = chunk_.tokens[t], columns = of_.columns;
    *grad_.beta.at<float>(batch, token, of_.head) = dot(du_[t], error, columns);
    const char* dout = grad_.out.at(batch, token, of_.head);
    char* to = grad_.v.at(batch, token, of_.head);
    for (i64 at = 0; at < columns; at += kLanes) {
      Vec dv = load(du_[t] + at) * chunk_.beta[t];
      if (call_.skip)
        dv = fma(splat(*call_.skip.at<float>(of_.head)),
                 read(grad_.out.dtype, dout, at, columns - at), dv);
      write(grad_.v.dtype, to, at, dv, columns - at);
    }
  }

  // The next token's dg is this one's, plus k (F u) - k (Z dr) - q (Z do). Every term has passed
  // through a decay, so a head that forgets fast gets a small gradient, not rounding noise.
  void finish_decay(i64 t) {
    float *dg = dg_[0], *to = grad_.g.at<float>(of_.document.batch, chunk_.tokens[t], of_.head);
    const i64 rows = of_.rows;
    for (i64 at = 0; at < rows; at += kLanes)
      store(dg + at, load(chunk_.decay[t] + at) == 0.0f ? Vec{} : load(dg + at));
    if (call_.g.size[3] > 1)
      write_row(DType::f32, reinterpret_cast<char*>(to), rows, dg);
    else
      *to = sum_row(rows, [&](i64 at, i64) { return load(dg + at); });
    for (i64 at = 0; at < rows; at += kLanes) {
      const Vec k = load(chunk_.k[t] + at);
      const Vec past = fma(k, load(dk_[t] + at), load(chunk_.q[t] + at) * load(dq_[t] + at));
      store(dg + at, fma(k, load(future_dk_[t] + at), load(dg + at) - past));
    }
  }

  void finish_keys(i64 t) {
    const Vec own = splat(dot(update_[t], dout_[t], of_.columns));
    const float *q = chunk_.q[t], *k = chunk_.k[t];
    for (i64 at = 0; at < of_.rows; at += kLanes) {
      store(dq_[t] + at, fma(own, load(k + at), load(dq_[t] + at)));
      store(dk_[t] + at, fma(own, load(q + at), load(dk_[t] + at) + load(future_dk_[t] + at)));
    }
    hand_over(grad_.q, t, dq_[t], q, chunk_.q_inverse[t]);
    hand_over(grad_.k, t, dk_[t], k, chunk_.k_inverse[t]);
  }

  void hand_over(const Tensor& sums, i64 t, const float* dunit, const float* unit, float inverse) {
    const i64 rows = of_.rows;
    const float along = call_.normalize ? dot(dunit, unit, rows) : 0.0f;
    float* to = sums.at<float>(of_.document.batch, chunk_.tokens[t], part_);
    for (i64 at = 0; at < rows; at += kLanes) {
      Vec dx = load(dunit + at);
      if (call_.normalize) dx = fma(splat(-along), load(unit + at), dx) * inverse;
      write(to + at, first_ ? dx : read(to + at, rows - at) + dx, rows - at);
    }
  }

  Rows for_values() const { return {kChunkTokens, of_.padded_columns}; }
  Rows for_keys() const { return {kChunkTokens, of_.padded_rows}; }
  Rows for_state() const { return {1, of_.state_size()}; }

  const Recurrence& of_;
  const Scan& call_;
  const ScanGradients& grad_;
  const i64 part_;
  const bool first_;
  Chunk chunk_{of_};
  float overlap_[kChunkTokens];  // q . k
  const Rows dout_ = for_values(), update_ = for_values(), du_ = for_values(), dr_ = for_values();
  const Rows dq_ = for_keys(), dk_ = for_keys(), future_dk_ = for_keys(), dg_{1, of_.padded_rows};
  const Rows future_ = for_state(), future_transposed_ = for_state();
  const Rows state_transposed_ = for_state();
};

inline void scan_backward(const Context& context, const Scan& call, const Documents& documents,
                          const ScanGradients& grad) {
  const i64 parts = grad.q.size[2], heads = call.v.size[2] / parts;
  parallel_for(scan_threads(context, call, documents), documents.count * parts, [&](i64 task) {
    for (i64 h = 0; h < heads; ++h) {
      const Recurrence of{call, documents.list[task / parts], task % parts * heads + h};
      ScanBackward(of, grad, task % parts, h == 0).run();
    }
  });
}

}  // namespace attnpin::ATTNPIN_ISA
