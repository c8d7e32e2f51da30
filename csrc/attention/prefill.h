// A block of rows against all its keys: one pass for the scores and their maximum, one for the sums.
#pragma once

#include "decode.h"
#include "tile.h"

namespace attnpin::ATTNPIN_ISA {

class Prefill {
 public:
  // Keeps at most `kept_scores` scores between the passes, and computes the others twice.
  Prefill(const Context& context, const Head& head, Range rows, i64 kept_scores)
      : head_(head),
        call_(head.call),
        block_(head, rows),
        words_(dot_words(context, call_.q.dtype)),
        kept_tiles_(min(tiles_, kept_scores / kTileSize)) {}

  void run() {
    const char* table[kBlockRows];
    queries_ = pack_transposed(block_.lines(call_.q, table), words_, query_words_.data(), kBlockRows);
    for (float& top : tops_) top = -kInfinity;
    bool* visible = visible_.data<bool>();
    for (i64 t = 0; t < tiles_; ++t) visible[t] = score(t);
    for (i64 r = 0; r < block_.vectors * kLanes; ++r)
      tops_[r] = top_score(call_, block_.rows[r], tops_[r]);

    std::memset(sums_.data(), 0, block_.count * value_pitch_ * sizeof(float));
    for (i64 t = 0; t < tiles_; ++t) {
      if (!visible[t]) continue;
      if (t >= kept_tiles_) score(t);
      sum(t);
    }
    for (i64 r = 0; r < block_.count; ++r)
      if (!finish_row(call_, block_.rows[r], tops_[r], weight_sums_[r], sums_.data() + r * value_pitch_))
        Decode(head_, 1, block_.range.piece(r, 1)).run(1);
  }

 private:
  static constexpr i64 kTileKeys = 48, kTileSize = kTileKeys * kBlockRows;

  float* scores(i64 t) const { return scores_.data() + min(t, kept_tiles_) * kTileSize; }

  Lines lines(const Tensor& tensor, i64 t, const char** table) const {
    return head_.key_lines(tensor, keys_.piece(t, kTileKeys), table);
  }

  bool score(i64 t) {
    ScoreTile tile(block_, keys_.piece(t, kTileKeys));
    if (!tile.load_offsets(offsets_.data())) return false;
    const char *table[kTileKeys], *next_table[kTileKeys];
    const Lines keys = lines(call_.k, t, table);
    const Lines next = t + 1 < tiles_ ? lines(call_.k, t + 1, next_table) : lines(call_.v, 0, next_table);
    const bool in_place = keys.dtype == DType::f32 && !keys.table;
    const Packed by_key = in_place ? Packed{reinterpret_cast<const float*>(keys.base), keys.stride / 4}
                                   : pack(keys, words_, packed_.data(), key_pitch_);
    float* values = scores(t);
    tile.dot(by_key, queries_, word_count(keys.length, by_key.pairs()), values, next);
    for (i64 v = 0; v < block_.vectors; ++v) {
      Vec largest = load(tops_ + v * kLanes);
      tile.each_score(v, values, [&](i64 at, Score score) {
        largest = larger(score.value, largest);
        store(values + at, score.value);
      });
      store(tops_ + v * kLanes, largest);
    }
    return true;
  }

  void sum(i64 t) {
    const Range keys = keys_.piece(t, kTileKeys);
    const float* values = scores(t);
    float* weights = weights_.data();
    for (i64 v = 0; v < block_.vectors; ++v) {
      const Vec top = load(tops_ + v * kLanes);
      Vec total = load(weight_sums_ + v * kLanes);
      for (i64 at = v * kLanes, end = keys.size() * kBlockRows; at < end; at += kBlockRows) {
        const Vec w = weight(load(values + at), top);
        total += w;
        store(weights + at, w);
      }
      store(weight_sums_ + v * kLanes, total);
    }
    const char* table[kTileKeys];
    const Packed by_key = pack(lines(call_.v, t, table), Words::single, packed_.data(), value_pitch_);
    ScoreTile(block_, keys).sum_over_keys(weights, by_key, call_.v.size[3], sums_.data(),
                                          value_pitch_, lines(call_.v, t + 1, table));
  }

  const Head& head_;
  const Attention& call_;
  const RowBlock block_;
  const Words words_;
  const Range keys_ = head_.keys_seen(block_.range);
  const i64 tiles_ = ceil_div(keys_.size(), kTileKeys), kept_tiles_;
  const i64 key_pitch_ = round_up(call_.k.size[3], 16), value_pitch_ = round_up(call_.v.size[3], 16);
  const Scratch scores_{(kept_tiles_ + 1) * kTileSize};
  const Scratch weights_{kTileSize};
  const Scratch query_words_{key_pitch_ * kBlockRows};
  const Scratch packed_{kTileKeys * max(key_pitch_, value_pitch_)};
  const Scratch sums_{kBlockRows * value_pitch_};
  const Scratch offsets_{ScoreTile::scratch_size(kTileKeys)};
  const Scratch visible_{tiles_, sizeof(bool)};
  Packed queries_{};
  float tops_[kBlockRows], weight_sums_[kBlockRows] = {};
};

}  // namespace attnpin::ATTNPIN_ISA
