// The backward pass. Each element of dq is one chain over keys, ascending. Each element of dk and
// dv is one chain over rows: blocks descending, and ascending within a block. Threads only ever
// hand a chain on, so their number changes no bits.
#pragma once

#include "forward.h"

namespace attnpin::ATTNPIN_ISA {

// Zeroes what isn't finite. A weight of zero must keep such a value out of the other sums; where
// the weight isn't zero, it is NaN already.
inline bool clear_nonfinite(float* values, i64 count) {
  Ints found{};
  for (i64 at = 0; at < count; at += kLanes) found |= ~is_finite(load(values + at));
  if (!any(found)) return false;
  for (i64 at = 0; at < count; at += kLanes)
    store(values + at, is_finite(load(values + at)) ? load(values + at) : Vec{});
  return true;
}

inline Packed pack_finite(const Lines& lines, float* to, i64 pitch) {
  const Packed packed = pack(lines, Words::single, to, pitch);
  clear_nonfinite(to, lines.count * pitch);
  return packed;
}

// Writes running sums back to the gradient rows that they were packed from.
inline void unpack(const float* sums, i64 pitch, const Lines& lines) {
  for (i64 i = 0; i < lines.count; ++i) {
    lines.prefetch_lines({i + kLinesAhead, i + kLinesAhead + 1});
    float* row = reinterpret_cast<float*>(const_cast<char*>(lines[i]));
    for (i64 at = 0; at < lines.length; at += kLanes)
      write(row + at, load(sums + i * pitch + at) + 0.0f, lines.length - at);
  }
}

struct Backward {
  const Context& context;
  const Attention& call;
  const AttentionGradients& grad;
  const float* deltas;  // [B, Q, H]: out . d out - d lse

  float delta(const Row& row) const {
    return deltas[(row.batch * call.q.size[1] + row.slot) * call.q.size[2] + row.head];
  }
  float statistic(const Row& row, int which) const {
    return *call.statistics.at<float>(row.batch, row.head, row.slot, which);
  }
};

// A run of keys, small enough to stay in cache with its gradients while blocks of rows pass by.
class KeySpan {
 public:
  static constexpr i64 kTileKeys = 96;

  static i64 longest(const Attention& call) {
    return clamp(200000 / (call.k.size[3] + call.v.size[3]) / kTileKeys, 2, 16) * kTileKeys;
  }

  KeySpan(const Backward& pass, const Head& head, Range keys)
      : pass_(pass), call_(pass.call), head_(head), keys_(keys) {}

  void run(Range rows) {
    const Range seeing = head_.rows_seeing(keys_).within(rows);
    if (seeing.empty()) return;
    const Lines k = lines(call_.k);
    finite_k_ = pack(k, Words::single, finite_key_words_.data(), k_pitch_);
    const bool changed = clear_nonfinite(finite_key_words_.data(), k.count * k_pitch_);
    k_ = changed || pairs_ ? pack(k, words_, key_words_.data(), word_pitch(k.length)) : finite_k_;
    v_ = pack(lines(call_.v), words_, value_words_.data(), word_pitch(call_.v.size[3]));
    pack(lines(pass_.grad.k), Words::single, dk_.data(), k_pitch_);
    pack(lines(pass_.grad.v), Words::single, dv_.data(), v_pitch_);
    const auto rows_of = [&](i64 block) {
      return head_.rows().piece(block, kBlockRows).within(seeing);
    };
    for (i64 block = (seeing.end - 1) / kBlockRows; block >= seeing.begin / kBlockRows; --block)
      add_block(RowBlock(head_, rows_of(block)), rows_of(block - 1));
    unpack(dk_.data(), k_pitch_, lines(pass_.grad.k));
    unpack(dv_.data(), v_pitch_, lines(pass_.grad.v));
  }

 private:
  Lines lines(const Tensor& tensor) const {
    return head_.key_lines(tensor, keys_, table_.data<const char*>());
  }
  i64 word_pitch(i64 length) const { return round_up(word_count(length, pairs_), kLanes); }

  // The rows of `next` are only prefetched.
  void add_block(const RowBlock& block, Range next) {
    const i64 d = call_.k.size[3], e = call_.v.size[3];
    const char* table[kBlockRows];
    const Lines q_lines = block.lines(call_.q, table);
    const Packed q = pack_finite(q_lines, q_.data(), k_pitch_);
    const Packed q_lanes = pack_transposed(q_lines, words_, q_lanes_.data(), kBlockRows);
    const Lines dout_lines = block.lines(pass_.grad.out, table);
    const Packed dout = pack_finite(dout_lines, dout_.data(), v_pitch_);
    const Packed dout_lanes = pack_transposed(dout_lines, words_, dout_lanes_.data(), kBlockRows);
    const Lines dq_lines = block.lines(pass_.grad.q, table);
    pack(dq_lines, Words::single, dq_.data(), k_pitch_);
    load_statistics(block);

    const Range keys = head_.keys_seen(block.range).within(keys_);
    const i64 tiles = ceil_div(keys.size(), kTileKeys),
              share = ceil_div(next.size(), max(tiles, 1));
    for (i64 t = 0; t < tiles; ++t) {
      const char* next_table[kBlockRows];
      const auto ahead = [&](const Tensor& x) {
        return head_.row_lines(x, next.piece(t, share), next_table);
      };
      const Range some = keys.piece(t, kTileKeys);
      const i64 j = some.begin - keys_.begin;
      ScoreTile tile(block, some);
      if (!tile.load_offsets(offsets_.data())) continue;
      tile.dot(k_.from(j), q_lanes, word_count(d, pairs_), p_.data(), ahead(call_.q));
      tile.dot(v_.from(j), dout_lanes, word_count(e, pairs_), ds_.data(), ahead(pass_.grad.out));
      differentiate(block, tile);
      tile.sum_over_rows(p_.data(), dout, e, dv_.data() + j * v_pitch_, v_pitch_);
      tile.sum_over_rows(ds_.data(), q, d, dk_.data() + j * k_pitch_, k_pitch_);
      tile.sum_over_keys(ds_.data(), finite_k_.from(j), d, dq_.data(), k_pitch_,
                         ahead(pass_.grad.q));
    }
    unpack(dq_.data(), k_pitch_, dq_lines);
  }

  void load_statistics(const RowBlock& block) {
    for (i64 r = 0; r < block.vectors * kLanes; ++r) {
      const Row& row = block.rows[r];
      tops_[r] = pass_.statistic(row, 0);
      deltas_[r] = pass_.delta(row);
      // pack_finite hid any NaN in this row's d out, so pass it on through the weights.
      inverses_[r] = pass_.statistic(row, 1) + (deltas_[r] - deltas_[r]);
    }
  }

  // Turns q.k into probabilities, and v.(d out) into the gradient of q.k, in place.
  void differentiate(const RowBlock& block, const ScoreTile& tile) const {
    float *p = p_.data(), *ds = ds_.data();
    const float scale = call_.scale;
    for (i64 v = 0; v < block.vectors; ++v) {
      const Vec top = load(tops_ + v * kLanes), inverse = load(inverses_ + v * kLanes);
      const Vec delta = load(deltas_ + v * kLanes);
      tile.each_score(v, p, [&](i64 at, Score score) {
        const Vec w = weight(score.value, top), probability = w * inverse;
        const Vec gradient = probability * (load(ds + at) - delta) * (score.cap_slope * scale);
        store(p + at, w == 0.0f ? Vec{} : probability);
        store(ds + at, w == 0.0f ? Vec{} : gradient);
      });
    }
  }

  const Backward& pass_;
  const Attention& call_;
  const Head& head_;
  const Range keys_;
  const Words words_ = dot_words(pass_.context, call_.q.dtype);
  const bool pairs_ = words_ != Words::single;
  const i64 k_pitch_ = round_up(call_.k.size[3], kLanes),
            v_pitch_ = round_up(call_.v.size[3], kLanes);
  const Scratch table_{keys_.size(), sizeof(char*)};
  const Scratch key_words_{keys_.size() * k_pitch_}, finite_key_words_{keys_.size() * k_pitch_};
  const Scratch value_words_{keys_.size() * v_pitch_};
  const Scratch dk_{keys_.size() * k_pitch_}, dv_{keys_.size() * v_pitch_};
  const Scratch q_{kBlockRows * k_pitch_}, q_lanes_{kBlockRows * k_pitch_},
      dq_{kBlockRows * k_pitch_};
  const Scratch dout_{kBlockRows * v_pitch_}, dout_lanes_{kBlockRows * v_pitch_};
  const Scratch p_{kTileKeys * kBlockRows}, ds_{kTileKeys * kBlockRows};
  const Scratch offsets_{ScoreTile::scratch_size(kTileKeys)};
  Packed k_{}, finite_k_{}, v_{};
  float tops_[kBlockRows], inverses_[kBlockRows], deltas_[kBlockRows];
};

// Fills in a row's delta and its share of its sink's gradient.
inline float prepare_row(const Backward& pass, const Row& row) {
  const Attention& call = pass.call;
  const AttentionGradients& grad = pass.grad;
  const float top = pass.statistic(row, 0), inverse = pass.statistic(row, 1);
  const float dlse = grad.lse ? *grad.lse.at<float>(row.batch, row.head, row.slot) : 0.0f;
  float delta = 0.0f, dsink = sink(call, row) == -kInfinity ? 0.0f : dlse;
  if (inverse != 0.0f) {
    const char* out = call.out.at(row.batch, row.slot, row.head);
    const char* dout = grad.out.at(row.batch, row.slot, row.head);
    delta = sum_row(call.out.size[3],
                    [&](i64 at, i64 count) {
                      return read(call.out.dtype, out, at, count) *
                             read(grad.out.dtype, dout, at, count);
                    }) -
            dlse;
    if (grad.sinks) dsink = -weight(splat(sink(call, row)), splat(top))[0] * inverse * delta;
  }
  if (grad.sinks) *grad.sinks.at<float>(row.batch, row.head, row.slot) = dsink;
  return delta;
}

inline void clear(int threads, const Tensor& sums) {
  constexpr i64 kShare = 2 << 20;
  const Range bytes{0, 4 * sums.size[0] * sums.size[1] * sums.size[2] * sums.size[3]};
  const i64 share = min(kShare, max(1 << 16, ceil_div(bytes.end, threads)));
  parallel_for(threads, ceil_div(bytes.end, share), [&](i64 task) {
    std::memset(sums.data + task * share, 0, bytes.piece(task, share).size());
  });
}

// A head with a large share of the work is cut into parts by parts cells. A cell waits for the
// one with the next rows and the one with the previous keys, so each diagonal runs in parallel.
inline i64 parts_of(const Head& head, double work, int threads) {
  if (head.rows().empty() || head.sequence.keys == 0) return 0;
  const double load = threads * head_work(head) / work;  // of one thread's fair share
  if (threads == 1 || load < 0.26) return 1;
  const i64 wanted = i64(12 * load);
  return max(1, min(wanted, min(head.rows().size() / kBlockRows, head.sequence.keys / 96)));
}

struct Cell {
  i64 sequence, kv_head;
  Range rows, keys;
};

inline void attention_backward(const Context& context, const Attention& call, const Plan& plan,
                               const AttentionGradients& grad) {
  const KernelScope scope;
  const double work = total_work(call, plan);
  const int threads = work < kSerialWork ? 1 : context.threads;
  const i64 queries = call.q.size[1], heads = call.q.size[2], kv_heads = call.k.size[2];
  const Range tokens{0, call.q.size[0] * queries};
  clear(threads, grad.q), clear(threads, grad.k), clear(threads, grad.v);
  const Scratch deltas(tokens.size() * heads);
  const Backward pass{context, call, grad, deltas.data()};
  parallel_for(threads, ceil_div(tokens.size(), 64), [&](i64 task) {
    const Range some = tokens.piece(task, 64);
    for (i64 t = some.begin; t < some.end; ++t)
      for (i64 h = 0; h < heads; ++h)
        deltas.data()[t * heads + h] = prepare_row(pass, {t / queries, t % queries, h, 0});
  });

  i64 waves = 0, most_cells = 0;
  for (i64 s = 0; s < plan.count; ++s) {
    const i64 parts = parts_of(Head{call, plan.sequences[s], 0}, work, threads);
    waves = max(waves, 2 * parts - 1), most_cells += parts * kv_heads;
  }
  const Scratch cell_memory(most_cells, sizeof(Cell));
  Cell* cells = cell_memory.data<Cell>();
  for (i64 wave = 0; wave < waves; ++wave) {
    i64 count = 0;
    for (i64 s = 0; s < plan.count; ++s) {
      const Head head{call, plan.sequences[s], 0};
      const i64 parts = parts_of(head, work, threads),
                blocks = ceil_div(head.rows().size(), kBlockRows);
      for (i64 key_part = max(0, wave - parts + 1); key_part <= min(wave, parts - 1); ++key_part) {
        const i64 row_part = parts - 1 - (wave - key_part), all = head.sequence.keys;
        const Range rows = Range{blocks * row_part / parts * kBlockRows,
                                 blocks * (row_part + 1) / parts * kBlockRows}
                               .within(head.rows());
        const Range keys =
            head.keys_seen(rows).within({all * key_part / parts, all * (key_part + 1) / parts});
        for (i64 h = 0; h < kv_heads && !keys.empty(); ++h) cells[count++] = {s, h, rows, keys};
      }
    }
    parallel_for(threads, count, [&](i64 task) {
      const Cell& cell = cells[task];
      const Head head{call, plan.sequences[cell.sequence], cell.kv_head};
      const i64 spans = ceil_div(cell.keys.size(), KeySpan::longest(call));
      const i64 length = round_up(ceil_div(cell.keys.size(), spans), KeySpan::kTileKeys);
      for (i64 span = 0; span * length < cell.keys.size(); ++span)
        KeySpan(pass, head, cell.keys.piece(span, length)).run(cell.rows);
    });
  }
}

}  // namespace attnpin::ATTNPIN_ISA
