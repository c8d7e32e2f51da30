// A block of rows against a run of keys, stored [key][row], so that lanes run across rows.
#pragma once

#include "../simd/multiply.h"
#include "softmax.h"

namespace attnpin::ATTNPIN_ISA {

class ScoreTile {
 public:
  // Floats of scratch memory that a tile of up to `keys` keys needs.
  static constexpr i64 scratch_size(i64 keys) { return 2 * kBlockRows * round_up(keys, kLanes); }

  ScoreTile(const RowBlock& block, Range keys) : block_(block), keys_(keys), scorer_(block.head) {
    const Head& head = block.head;
    const i64 first = block.positions[0], last = block.positions[block.count - 1];
    all_in_reach_ = keys.begin >= last - head.left && keys.end - 1 <= first + head.right;
  }

  // Reads the tile's part of the mask and bias. Returns whether they leave any key visible.
  bool load_offsets(float* scratch) {
    if (!scorer_.offsets) return true;
    const i64 count = keys_.size(), pitch = round_up(count, kLanes);
    float* by_row = scratch + kBlockRows * pitch;
    Ints visible{};
    for (i64 r = 0; r < block_.count; ++r) {
      read_offsets(block_.head, block_.rows[r], keys_, by_row + r * pitch);
      for (i64 j = 0; j < count; j += kLanes)
        visible |= (load(by_row + r * pitch + j) != -kInfinity) & (lane_numbers() < int(count - j));
    }
    if (!any(visible)) return false;
    offsets_ = scratch;
    pack_transposed(float_lines(by_row, block_.count, count, pitch), Words::single, scratch,
                    kBlockRows);
    return true;
  }

  // dots[key][row] = by_key[key] . by_lane[:, row], where the key may be within the row's reach.
  void dot(Packed by_key, Packed by_lane, i64 depth, float* dots, const Lines& next) const {
    const i64 step = all_in_reach_ && next.count == 0 ? keys_.size() : kTileRows;
    for (i64 j = 0; j < keys_.size(); j += step) {
      const Range strip{j, min(j + step, keys_.size())};
      next.prefetch_share(strip, keys_.size());
      const Range rows = rows_seeing(strip);
      if (rows.empty()) continue;
      const i64 first = rows.begin / kLanes * kLanes;
      const Shape shape{strip.size(), rows.end - first, depth};
      multiply(dots + j * kBlockRows + first, kBlockRows, by_key.from(j), by_lane.from(0, first),
               shape, Into::overwrite, step > kTileRows ? following(by_key, shape) : Fetch{});
    }
  }

  // If so, every score is dot * scale.
  bool is_plain() const { return all_in_reach_ && scorer_.plain(); }

  // Calls use(index, score) down the keys, for the rows of vector `v`.
  template <class Use>
  ATTNPIN_INLINE void each_score(i64 v, const float* dots, const Use& use) const {
    const Scorer scorer = scorer_;
    const i64 end = keys_.size() * kBlockRows;
    if (is_plain()) {
      _Pragma("GCC unroll 2") for (i64 at = v * kLanes; at < end; at += kBlockRows) {
        use(at, Score{load(dots + at) * scorer.scale, splat(1.0f)});
      }
      return;
    }
    Ints distance = std::int32_t(keys_.begin) - load<Ints>(block_.positions + v * kLanes);
    const Vec slope = load(block_.slopes + v * kLanes);
    for (i64 at = v * kLanes; at < end; at += kBlockRows, distance += 1)
      use(at, scorer(load(dots + at), distance, slope, scorer.offsets ? offsets_ + at : nullptr));
  }

  // Continues sums[row] += tile[key][row] * by_key[key] over the keys.
  void sum_over_keys(const float* tile, Packed by_key, i64 length, float* sums, i64 pitch,
                     const Lines& next) const {
    const i64 step = all_in_reach_ && next.count == 0 ? block_.count : kTileRows;
    for (i64 r = 0; r < block_.count; r += step) {
      const Range rows{r, min(r + step, block_.count)};
      next.prefetch_share(rows, block_.count);
      const Range keys = all_in_reach_ ? keys_ : block_.keys_seen(rows).within(keys_);
      if (keys.empty()) continue;
      const i64 j = keys.begin - keys_.begin;
      const Shape shape{rows.size(), length, keys.size()};
      multiply_transposed(sums + r * pitch, pitch, Packed{tile, kBlockRows}.from(j, r),
                          by_key.from(j), shape, Into::continue_chain,
                          step > kTileRows ? following(by_key, shape) : Fetch{});
    }
  }

  // Continues sums[key] += tile[key][row] * by_row[row] over the rows.
  void sum_over_rows(const float* tile, Packed by_row, i64 length, float* sums, i64 pitch) const {
    const i64 step = all_in_reach_ ? keys_.size() : kTileRows;
    for (i64 j = 0; j < keys_.size(); j += step) {
      const Range strip{j, min(j + step, keys_.size())}, rows = rows_seeing(strip);
      if (rows.empty()) continue;
      multiply(sums + j * pitch, pitch, Packed{tile, kBlockRows}.from(j, rows.begin),
               by_row.from(rows.begin), {strip.size(), length, rows.size()}, Into::continue_chain);
    }
  }

 private:
  // The next tile's keys lie right after this one's, and in a long sequence far from any cache.
  Fetch following(Packed by_key, Shape shape) const {
    const auto* words = reinterpret_cast<const char*>(by_key.words);
    return fetch_during(shape, words + 4 * keys_.size() * by_key.pitch,
                        4 * keys_.size() * by_key.pitch);
  }

  Range rows_seeing(Range strip) const {
    if (all_in_reach_) return {0, block_.count};
    return block_.rows_seeing({keys_.begin + strip.begin, keys_.begin + strip.end});
  }

  const RowBlock& block_;
  Range keys_;
  Scorer scorer_;
  bool all_in_reach_;
  const float* offsets_ = nullptr;
};

}  // namespace attnpin::ATTNPIN_ISA
