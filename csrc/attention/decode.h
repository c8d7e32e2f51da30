// Too few rows to fill the lanes: scores are stored [row][key], and k and v are streamed once.
#pragma once

#include "../simd/stream.h"
#include "softmax.h"

namespace attnpin::ATTNPIN_ISA {

// The same rows of several neighbouring key/value heads. Where a token's heads lie together in
// memory, taking them together reads it in order.
class Decode {
 public:
  Decode(const Head& first, i64 heads, Range rows)
      : first_(first), call_(first.call), heads_(heads), rows_(rows) {}

  // With several threads, they share the keys and then the value columns.
  void run(int threads) {
    const Lines keys = first_.key_lines(call_.k, keys_, table_.data<const char*>());
    for (i64 h = 0; h < heads_; ++h) pack_queries(h);
    const Range all_keys{0, keys_.size()};
    const i64 key_share = round_up(ceil_div(max(1, keys_.size()), threads), kKeyTile);
    parallel_for(threads, ceil_div(keys_.size(), key_share),
                 [&](i64 part) { dot_keys(keys, all_keys.piece(part, key_share)); });
    parallel_for(threads, heads_ * count_, [&](i64 row) { weigh_keys(row); });

    const Lines values = first_.key_lines(call_.v, keys_, table_.data<const char*>());
    const i64 column_share = round_up(ceil_div(values.length, threads), 32);
    parallel_for(threads, ceil_div(values.length, column_share), [&](i64 part) {
      sum_values(values, Range{0, values.length}.piece(part, column_share));
    });
    for (i64 row = 0; row < heads_ * count_; ++row)
      if (!finish(row)) sum_weighted_values_only(values, row), finish(row);
  }

 private:
  static constexpr i64 kKeyTile = 16;

  Row row(i64 index) const {
    Row row = first_.row(rows_.begin + index % count_);
    row.head += index / count_ * first_.group;
    return row;
  }
  float* scores(i64 row) const { return scores_.data() + row * score_pitch_; }
  float* sums(i64 row) const { return sums_.data() + row * sum_pitch_; }
  float& top(i64 row) const { return tops_.data()[row]; }
  float& weight_sum(i64 row) const { return tops_.data()[heads_ * count_ + row]; }

  static Lines shifted(Lines lines, i64 bytes) {
    lines.table ? void(lines.stride += bytes) : void(lines.base += bytes);
    return lines;
  }

  // What to prefetch while head h works on a tile. For several heads, the next tile's share of
  // memory in address order; for one, a tile further on, since one tile takes too little time.
  Lines upcoming(const Lines& lines, const Tensor& tensor, i64 tile, i64 h) const {
    const i64 bytes = lines.length * width(lines.dtype);
    const i64 begin = tile + kKeyTile * (heads_ > 1 ? 1 : ceil_div(2048, bytes));
    if (begin >= lines.count) return lines.only({0, 0});
    const Range next = Range{begin, begin + kKeyTile}.within({0, lines.count});
    if (tensor.stride[2] != bytes || kKeyTile % heads_ != 0 ||
        bytes != tensor.size[3] * width(lines.dtype))
      return shifted(lines.only(next), h * tensor.stride[2]);
    const Range share = next.piece(h, kKeyTile / heads_);
    Lines tokens = lines.only(share.empty() ? Range{0, 0} : share);
    tokens.length *= heads_;
    return tokens;
  }

  void pack_queries(i64 h) const {
    const char* table[kFewRows];
    for (i64 r = 0; r < count_; ++r) {
      const Row at = row(h * count_ + r);
      table[r] = call_.q.at(at.batch, at.slot, at.head);
    }
    pack_for_dots(listed(call_.q.dtype, table, count_, call_.q.size[3]),
                  queries_.data() + h * count_ * query_pitch_);
  }

  void dot_keys(const Lines& keys, Range some) const {
    for (i64 tile = some.begin; tile < some.end; tile += kKeyTile)
      for (i64 h = 0; h < heads_; ++h) {
        const Packed queries{queries_.data() + h * count_ * query_pitch_, query_pitch_};
        const Lines next = upcoming(keys, call_.k, tile, h);
        for (i64 j = tile, part = 0; j < min(tile + kKeyTile, some.end); j += kLanes, ++part) {
          const Lines lines = keys.only({j, min(j + kLanes, some.end)});
          const Range share =
              Range{0, next.count}.piece(part, ceil_div(next.count * kLanes, kKeyTile));
          dot_lines(queries, count_, shifted(lines, h * call_.k.stride[2]), keys.length,
                    scores(h * count_) + j, score_pitch_,
                    next.only(share.empty() ? Range{} : share));
        }
      }
  }

  // Turns a row's dot products into weights.
  void weigh_keys(i64 index) const {
    const Row at = row(index);
    const Scorer scorer(first_);
    const i64 count = keys_.size();
    const Scratch offsets(scorer.offsets ? score_pitch_ : 0);
    if (scorer.offsets && count > 0) read_offsets(first_, at, keys_, offsets.data());
    float* values = scores(index);
    const Vec slope = splat(first_.slope(at));
    Ints distance = lane_numbers() + std::int32_t(keys_.begin - at.position);
    Vec largest = splat(-kInfinity);
    for (i64 j = 0; j < count; j += kLanes, distance += kLanes) {
      Vec score =
          scorer(load(values + j), distance, slope, scorer.offsets ? offsets.data() + j : nullptr)
              .value;
      if (j + kLanes > count) score = lane_numbers() < int(count - j) ? score : splat(-kInfinity);
      largest = larger(score, largest);
      store(values + j, score);
    }
    const Vec from = splat(top(index) = top_score(call_, at, largest_lane(largest)));
    for (i64 j = 0; j < count; j += kLanes) store(values + j, weight(load(values + j), from));
    weight_sum(index) = 0.0f;
    std::memset(sums(index), 0, sum_pitch_ * sizeof(float));
  }

  void sum_values(Lines values, Range columns) const {
    values = shifted(values, columns.begin * width(values.dtype));
    values.length = columns.size();
    for (i64 tile = 0; tile < values.count; tile += kKeyTile) {
      const Lines lines = values.only({tile, min(tile + kKeyTile, values.count)});
      for (i64 h = 0; h < heads_; ++h) {
        weigh_lines({scores(h * count_) + tile, score_pitch_}, count_,
                    shifted(lines, h * call_.v.stride[2]), sums(h * count_) + columns.begin,
                    sum_pitch_, upcoming(values, call_.v, tile, h));
        // Each row's sum of weights is a scalar chain, whose latency hides behind the streaming.
        for (i64 r = h * count_; columns.begin == 0 && r < (h + 1) * count_; ++r) {
          float sum = weight_sum(r);
          const float* weights = scores(r) + tile;
          for (i64 j = 0; j < lines.count; ++j) sum += weights[j];
          weight_sum(r) = sum;
        }
      }
    }
  }

  void sum_weighted_values_only(const Lines& values, i64 row) const {
    const Lines own = shifted(values, row / count_ * call_.v.stride[2]);
    std::memset(sums(row), 0, sum_pitch_ * sizeof(float));
    for (i64 j = 0; j < values.count; ++j)
      if (scores(row)[j] != 0.0f)
        weigh_lines({scores(row) + j, 0}, 1, own.only({j, j + 1}), sums(row), 0, own.only({}));
  }

  bool finish(i64 index) const {
    return finish_row(call_, row(index), top(index), weight_sum(index), sums(index));
  }

  const Head& first_;
  const Attention& call_;
  const i64 heads_;
  const Range rows_;
  const Range keys_ = first_.keys_seen(rows_);
  const i64 count_ = rows_.size();
  const i64 query_pitch_ = dot_pitch(call_.q.size[3]);
  // An odd number of cache lines, so that rows fall in different cache sets.
  const i64 score_pitch_ = round_up(keys_.size(), 32) + 16;
  const i64 sum_pitch_ = round_up(call_.v.size[3], 16);
  const Scratch table_{keys_.size(), sizeof(char*)};
  const Scratch queries_{heads_ * count_ * query_pitch_};
  const Scratch scores_{heads_ * count_ * score_pitch_};
  const Scratch sums_{heads_ * count_ * sum_pitch_};
  const Scratch tops_{2 * heads_ * count_};
};

}  // namespace attnpin::ATTNPIN_ISA
