// Blocks of rows against all their keys: one pass for the scores and their maximum, one for the
// sums.
#pragma once

#include "decode.h"
#include "tile.h"

namespace attnpin::ATTNPIN_ISA {

// A head's k or v, packed as blocks first need them and kept for later blocks. Keys past `most`
// are packed anew each time.
class PackedKeys {
 public:
  static constexpr i64 kTileKeys = 96;

  PackedKeys(const Head& head, const Tensor& tensor, Words words, Range keys, i64 most)
      : head_(head), tensor_(tensor), words_(words), kept_(keys.piece(0, most)) {}

  Packed tile(Range keys) {
    const char* table[kTileKeys];
    if (keys.end > kept_.end)
      return pack(head_.key_lines(tensor_, keys, table), words_, tile_words_.data(), pitch_);
    while (packed_end_ < keys.end) {
      const Range some = Range{packed_end_, keys.end}.piece(0, kTileKeys);
      const Packed part = pack(head_.key_lines(tensor_, some, table), words_, kept(some), pitch_);
      least_exponent_ = int(min(least_exponent_, part.least_exponent));
      packed_end_ = some.end;
    }
    return {kept(keys), pitch_, least_exponent_};
  }

  // What `tile` will have to read from the tensor.
  Lines unpacked(Range keys, const char** table) const {
    if (keys.end <= kept_.end) keys.begin = max(keys.begin, packed_end_);
    return head_.key_lines(tensor_, keys, table);
  }

  i64 depth() const { return word_count(tensor_.size[3], words_ != Words::single); }

 private:
  float* kept(Range keys) const { return kept_words_.data() + (keys.begin - kept_.begin) * pitch_; }

  const Head& head_;
  const Tensor& tensor_;
  const Words words_;
  const Range kept_;
  const i64 pitch_ = round_up(depth(), kLanes);
  const Scratch kept_words_{kept_.size() * pitch_}, tile_words_{kTileKeys * pitch_};
  i64 packed_end_ = kept_.begin;
  int least_exponent_ = 255;
};

class Prefill {
 public:
  static constexpr i64 kTileKeys = PackedKeys::kTileKeys, kTileSize = kTileKeys * kBlockRows;
  static constexpr int kVectors = kBlockRows / kLanes;

  // `scores` holds `kept_tiles` between the passes, and one more for those computed twice.
  Prefill(const RowBlock& block, PackedKeys& k, PackedKeys& v, float* scores, i64 kept_tiles)
      : block_(block), k_(k), v_(v), scores_(scores), kept_tiles_(kept_tiles) {}

  // `next_queries` are only prefetched.
  void run(Words words, const Lines& next_queries) {
    const char* table[kBlockRows > kTileKeys ? kBlockRows : kTileKeys];
    queries_ =
        pack_transposed(block_.lines(call_.q, table), words, query_words_.data(), kBlockRows);
    for (float& top : tops_) top = -kInfinity;
    bool* visible = visible_.data<bool>();
    for (i64 t = 0; t < tiles_; ++t)
      visible[t] = score(t, t + 1 < tiles_ ? k_.unpacked(tile_keys(t + 1), table)
                                           : v_.unpacked(tile_keys(0), table));
    for (i64 r = 0; r < block_.vectors * kLanes; ++r)
      tops_[r] = top_score(call_, block_.rows[r], tops_[r]);

    std::memset(sums_.data(), 0, block_.count * sum_pitch_ * sizeof(float));
    for (i64 t = 0; t < tiles_; ++t) {
      if (!visible[t]) continue;
      if (t >= kept_tiles_) score(t, k_.unpacked(tile_keys(t + 1), table));
      Lines next = v_.unpacked(tile_keys(t + 1), table);
      if (next.count == 0 && t == 0) next = next_queries;
      if (t + 1 == tiles_) next = block_.lines(call_.out, table);
      sum(t, next);
    }
    for (i64 r = 0; r < block_.count; ++r)
      if (!finish_row(call_, block_.rows[r], tops_[r], weight_sums_[r],
                      sums_.data() + r * sum_pitch_))
        Decode(block_.head, 1, block_.range.piece(r, 1)).run(words, 1);
  }

 private:
  Range tile_keys(i64 t) const { return keys_.piece(t, kTileKeys); }
  float* scores(i64 t) const { return scores_ + min(t, kept_tiles_) * kTileSize; }

  bool score(i64 t, const Lines& next) {
    ScoreTile tile(block_, tile_keys(t));
    if (!tile.load_offsets(offsets_.data())) return false;
    float* values = scores(t);
    tile.dot(k_.tile(tile_keys(t)), queries_, k_.depth(), values, next);
    if (tile.is_plain() && block_.vectors == kVectors) {
      scale_all(values, tile_keys(t).size());
      return true;
    }
    for (i64 v = 0; v < block_.vectors; ++v) {
      Vec largest = load(tops_ + v * kLanes);
      tile.each_score(v, values, [&](i64 at, Score score) {
        prefetch(reinterpret_cast<const char*>(values + at), kTileSize * sizeof(float));
        largest = larger(score.value, largest);
        store(values + at, score.value);
      });
      store(tops_ + v * kLanes, largest);
    }
    return true;
  }

  // The usual tile, in the order of memory.
  void scale_all(float* values, i64 keys) {
    const float scale = call_.scale;
    Vec largest[kVectors];
    ATTNPIN_UNROLL for (int v = 0; v < kVectors; ++v) largest[v] = load(tops_ + v * kLanes);
    for (; keys > 0; --keys, values += kBlockRows) {
      ATTNPIN_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* at = values + v * kLanes;
        if (v * kLanes % 16 == 0) prefetch(reinterpret_cast<const char*>(at), 4 * kTileSize);
        const Vec score = load(at) * scale;
        largest[v] = larger(score, largest[v]);
        store(at, score);
      }
    }
    ATTNPIN_UNROLL for (int v = 0; v < kVectors; ++v) store(tops_ + v * kLanes, largest[v]);
  }

  void sum(i64 t, const Lines& next) {
    const Range keys = tile_keys(t);
    float* values = scores(t);
    for (i64 v = 0; v < block_.vectors; ++v) {
      const Vec top = load(tops_ + v * kLanes);
      Vec total = load(weight_sums_ + v * kLanes);
      for (i64 at = v * kLanes, end = keys.size() * kBlockRows; at < end; at += kBlockRows) {
        prefetch(reinterpret_cast<const char*>(values + at), kTileSize * sizeof(float));
        const Vec w = weight(load(values + at), top);
        total += w;
        store(values + at, w);
      }
      store(weight_sums_ + v * kLanes, total);
    }
    ScoreTile(block_, keys)
        .sum_over_keys(values, v_.tile(keys), v_.depth(), sums_.data(), sum_pitch_, next);
  }

  const RowBlock& block_;
  const Attention& call_ = block_.head.call;
  PackedKeys &k_, &v_;
  float* const scores_;
  const Range keys_ = block_.head.keys_seen(block_.range);
  const i64 tiles_ = ceil_div(keys_.size(), kTileKeys), kept_tiles_;
  const i64 sum_pitch_ = round_up(v_.depth(), kLanes);
  const Scratch query_words_{round_up(k_.depth(), kLanes) * kBlockRows};
  const Scratch sums_{kBlockRows * sum_pitch_};
  const Scratch offsets_{ScoreTile::scratch_size(kTileKeys)};
  const Scratch visible_{tiles_, sizeof(bool)};
  Packed queries_{};
  float tops_[kBlockRows], weight_sums_[kBlockRows] = {};
};

// Runs a band of blocks, in about `budget` words of scratch memory. Scores have first claim on
// it, since computing them twice costs more than packing again.
inline void prefill(const Context& context, const Head& head, Range rows, i64 budget) {
  const Attention& call = head.call;
  const Words words = dot_words(context, call.q.dtype);
  const Range keys = head.keys_seen(rows);
  const i64 blocks = ceil_div(rows.size(), kBlockRows),
            scored = min(keys.size(), budget / kBlockRows);
  const i64 packed =
      blocks > 1 ? (budget - scored * kBlockRows) / (call.k.size[3] + call.v.size[3]) : 0;
  const i64 kept_tiles = ceil_div(scored, Prefill::kTileKeys);
  const Scratch scores((kept_tiles + 1) * Prefill::kTileSize);
  PackedKeys k(head, call.k, words, keys, packed), v(head, call.v, Words::single, keys, packed);
  for (i64 b = 0; b < blocks; ++b) {
    const Range some = rows.piece(b, kBlockRows);
    if (some.size() <= kFewRows) {
      Decode(head, 1, some).run(words, 1);
      continue;
    }
    const char* table[kBlockRows];
    const Lines next = head.row_lines(call.q, rows.piece(b + 1, kBlockRows), table);
    Prefill(RowBlock(head, some), k, v, scores.data(), kept_tiles).run(words, next);
  }
}

}  // namespace attnpin::ATTNPIN_ISA
