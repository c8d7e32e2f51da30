// One sequence under one key/value head. Its rows are the queries of all the heads that share it:
// row = query * group + head within the group.
#pragma once

#include "../simd/pack.h"

namespace attnpin::ATTNPIN_ISA {

// Where a row lies in the call's tensors, and in its sequence.
struct Row {
  i64 batch, slot, head, position;
};

struct Head {
  const Attention& call;
  const Sequence& sequence;
  i64 kv_head;
  i64 group = call.q.size[2] / call.k.size[2];
  i64 shift = sequence.keys - sequence.queries;
  // Beyond any distance in the sequence, yet within 32 bits.
  i64 unlimited = sequence.keys + sequence.queries;
  i64 left = call.left < 0 ? unlimited : min(call.left, unlimited);
  i64 right = call.right < 0 ? unlimited : min(call.right, unlimited);

  Range rows() const { return {0, sequence.queries * group}; }

  Row row(i64 index) const {
    const i64 query = group == 1 ? index : index / group;
    const i64 slot =
        sequence.query_slots ? sequence.query_slots[query] : sequence.first_query + query;
    return {sequence.batch, slot, kv_head * group + index - query * group, query + shift};
  }

  // The keys within reach of some position from `first` to `last`.
  Range keys_near(i64 first, i64 last) const {
    return {clamp(first - left, 0, sequence.keys), clamp(last + right + 1, 0, sequence.keys)};
  }

  Range keys_seen(Range rows) const {
    return keys_near(rows.begin / group + shift, (rows.end - 1) / group + shift);
  }

  Range rows_seeing(Range keys) const {
    const Range queries{keys.begin - right - shift, keys.end + left - shift};
    return Range{queries.begin * group, queries.end * group}.within(rows());
  }

  i64 key_slot(i64 key) const {
    return sequence.key_slots ? sequence.key_slots[key] : sequence.first_key + key;
  }

  // The rows of `tensor` (k, v or a gradient of theirs) for `keys`. May fill and use `table`.
  Lines key_lines(const Tensor& tensor, Range keys, const char** table) const {
    const i64 count = keys.size(), length = tensor.size[3];
    if (count == 0) return listed(tensor.dtype, table, 0, length);
    if (sequence.pages) {
      const i64 page_size = tensor.size[1];
      i64 page = keys.begin / page_size, slot = keys.begin % page_size;
      for (i64 j = 0; j < count; ++j) {
        table[j] = tensor.at(sequence.pages[page], slot, kv_head);
        if (++slot == page_size) slot = 0, ++page;
      }
    } else if (sequence.key_slots) {
      for (i64 j = 0; j < count; ++j)
        table[j] = tensor.at(sequence.batch, sequence.key_slots[keys.begin + j], kv_head);
    } else {
      const char* first = tensor.at(sequence.batch, key_slot(keys.begin), kv_head);
      return {tensor.dtype, count, length, first, tensor.stride[1]};
    }
    return listed(tensor.dtype, table, count, length);
  }

  // The same for `rows` of a tensor shaped like q.
  Lines row_lines(const Tensor& tensor, Range rows, const char** table) const {
    for (i64 r = 0; r < rows.size(); ++r) {
      const Row at = row(rows.begin + r);
      table[r] = tensor.at(at.batch, at.slot, at.head);
    }
    return listed(tensor.dtype, table, rows.size(), tensor.size[3]);
  }

  float slope(const Row& row) const {
    return call.slopes ? *call.slopes.at<float>(sequence.number, row.head) : 0.0f;
  }
};

// Rows are taken this many at a time on every instruction set, since that fixes the order in
// which the backward pass adds them.
constexpr int kBlockRows = 64;

struct RowBlock {
  const Head& head;
  Range range;
  i64 count = range.size(), vectors = ceil_div(count, kLanes);
  Row rows[kBlockRows];
  // Lanes past `count` repeat the last row.
  std::int32_t positions[kBlockRows];
  float slopes[kBlockRows];

  RowBlock(const Head& head, Range range) : head(head), range(range) {
    for (i64 r = 0; r < vectors * kLanes; ++r) {
      rows[r] = r < count ? head.row(range.begin + r) : rows[count - 1];
      positions[r] = std::int32_t(rows[r].position);
      slopes[r] = head.slope(rows[r]);
    }
  }

  // The keys within reach of some of the block's rows.
  Range keys_seen(Range some) const {
    return head.keys_near(positions[some.begin], positions[some.end - 1]);
  }

  // Which of the block's rows have some of `keys` within reach.
  Range rows_seeing(Range keys) const {
    const Range seeing = head.rows_seeing(keys).within(range);
    return {seeing.begin - range.begin, seeing.end - range.begin};
  }

  Lines lines(const Tensor& tensor, const char** table) const {
    return head.row_lines(tensor, range, table);
  }
};

}  // namespace attnpin::ATTNPIN_ISA
