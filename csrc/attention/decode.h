// Too few rows to fill the lanes: scores are stored [row][key], and k and v are streamed once.
#pragma once

#include "../simd/stream.h"
#include "softmax.h"

namespace attnpin::ATTNPIN_ISA {

// The same rows of several neighbouring key/value heads. Where a token's heads lie together in
// memory, taking them together reads it in order.
class Decode {
 public:
  static constexpr i64 kMostHeads = 16;

  Decode(const Head& first, i64 heads, Range rows)
      : first_(first), call_(first.call), heads_(heads), rows_(rows) {}

  // With several threads, they share the keys and then the value columns.
  void run(Words words, int threads) {
    const Lines keys = first_.key_lines(call_.k, keys_, table_.data<const char*>());
    for (i64 h = 0; h < heads_; ++h) pack_queries(h, words);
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
  static constexpr i64 kKeyTile = kDotLines;
  // Little enough that what is fetched and what is in use both fit the first-level cache.
  static constexpr i64 kBytesAhead = 8 << 10;

  Row row(i64 index) const {
    Row row = first_.row(rows_.begin + index % count_);
    row.head += index / count_ * first_.group;
    return row;
  }
  float* scores(i64 row) const { return scores_.data() + row * score_pitch_; }
  float* sums(i64 row) const { return sums_.data() + row * sum_pitch_; }
  float& top(i64 row) const { return tops_.data()[row]; }
  float& weight_sum(i64 row) const { return tops_.data()[heads_ * count_ + row]; }

  // Whether a token's lines for all our heads are one run of memory.
  bool heads_adjoin(const Lines& lines, const Tensor& tensor) const {
    return heads_ > 1 && tensor.stride[2] == lines.bytes() && lines.length == tensor.size[3];
  }

  Lines whole_tokens(const Lines& lines, Range tokens) const {
    Lines runs = lines.those_in(tokens);
    runs.length *= heads_;
    return runs;
  }

  // How many keys ahead to prefetch, in whole tiles.
  i64 keys_ahead(const Lines& lines) const {
    return kKeyTile * ceil_div(kBytesAhead, kKeyTile * heads_ * lines.bytes());
  }

  void pack_queries(i64 h, Words words) {
    const char* table[kFewRows];
    for (i64 r = 0; r < count_; ++r) {
      const Row at = row(h * count_ + r);
      table[r] = call_.q.at(at.batch, at.slot, at.head);
    }
    queries_[h] = FewRows::of(listed(call_.q.dtype, table, count_, call_.q.size[3]), words,
                              query_words_.data() + h * query_size_);
  }

  void dot_keys(const Lines& keys, Range some) const {
    const i64 ahead = keys_ahead(keys), stride = call_.k.stride[2];
    // Each head then prefetches its share of the next tile, in address order.
    const bool in_order = heads_adjoin(keys, call_.k) && kKeyTile % heads_ == 0;
    const i64 share = in_order ? kKeyTile / heads_ : kKeyTile;
    for (i64 tile = some.begin; tile < some.end; tile += kKeyTile)
      for (i64 h = 0; h < heads_; ++h) {
        const Range upcoming{tile + ahead, tile + ahead + kKeyTile};
        const Lines next = in_order ? whole_tokens(keys, upcoming.piece(h, share))
                                    : keys.those_in(upcoming).shifted(h * stride);
        dot_lines(queries_[h],
                  keys.only({tile, min(tile + kKeyTile, some.end)}).shifted(h * stride),
                  keys.length, scores(h * count_) + tile, score_pitch_, next);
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
    values = values.shifted(columns.begin * width(values.dtype));
    values.length = columns.size();
    const i64 ahead = keys_ahead(values), stride = call_.v.stride[2];
    const bool in_order = heads_adjoin(values, call_.v);
    // Float32 waits on memory, and gains by short steps. In 16 bits, reloading the sums costs more.
    const i64 step = values.dtype == DType::f32
                         ? clamp(kBytesAhead / (heads_ * values.bytes()), 2, kKeyTile)
                         : kKeyTile;
    for (i64 tile = 0; tile < values.count; tile += kKeyTile) {
      const Range keys = Range{tile, values.count}.piece(0, kKeyTile);
      for (i64 j = tile; in_order && j < keys.end; j += step) {
        const i64 end = min(j + step, keys.end), lead = step < kKeyTile ? step : ahead;
        weigh_lines({scores(0) + j, score_pitch_}, count_, values.only({j, end}), sums(0),
                    sum_pitch_, whole_tokens(values, {j + lead, end + lead}), {heads_, stride});
      }
      for (i64 h = 0; !in_order && h < heads_; ++h)
        weigh_lines({scores(h * count_) + tile, score_pitch_}, count_,
                    values.only(keys).shifted(h * stride), sums(h * count_) + columns.begin,
                    sum_pitch_,
                    values.those_in({tile + ahead, keys.end + ahead}).shifted(h * stride));
      if (columns.begin == 0) sum_weights(keys);
    }
  }

  // Each row's sum is a scalar chain, whose latency hides behind the streaming.
  void sum_weights(Range keys) const {
    for (i64 r = 0; r < heads_ * count_; ++r) {
      float sum = weight_sum(r);
      const float* weights = scores(r) + keys.begin;
      if (keys.size() == kKeyTile) {
        ATTNPIN_UNROLL for (i64 j = 0; j < kKeyTile; ++j) sum += weights[j];
      } else {
        for (i64 j = 0; j < keys.size(); ++j) sum += weights[j];
      }
      weight_sum(r) = sum;
    }
  }

  void sum_weighted_values_only(const Lines& values, i64 row) const {
    const Lines own = values.shifted(row / count_ * call_.v.stride[2]);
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
  const i64 query_size_ = FewRows::scratch_size(count_, call_.q.size[3]);
  // An odd number of cache lines, so that rows fall in different cache sets.
  const i64 score_pitch_ = round_up(keys_.size(), 32) + 16;
  const i64 sum_pitch_ = round_up(call_.v.size[3], 16);
  const Scratch table_{keys_.size(), sizeof(char*)};
  const Scratch query_words_{heads_ * query_size_};
  const Scratch scores_{heads_ * count_ * score_pitch_};
  const Scratch sums_{heads_ * count_ * sum_pitch_};
  const Scratch tops_{2 * heads_ * count_};
  FewRows queries_[kMostHeads];
};

}  // namespace attnpin::ATTNPIN_ISA
