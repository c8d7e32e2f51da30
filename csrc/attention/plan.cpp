#include "plan.h"

#include "../reject.h"

namespace attnpin {
namespace {

std::vector<i64> boundaries(const Tensor& given, char side, i64 rows, i64 longest) {
  std::vector<i64> ends(given.size[0]);
  for (i64 i = 0; i < given.size[0]; ++i) {
    ends[i] = given.index(i);
    if (i == 0 && ends[0] != 0)
      reject("cu_seqlens_", side, " starts at ", ends[0],
             ", but must start at 0. Put a 0 before the running totals of the lengths.");
    if (i > 0 && ends[i] < ends[i - 1])
      reject("cu_seqlens_", side, " decreases from ", ends[i - 1], " to ", ends[i], " at entry ", i,
             ". Pass running totals of the lengths, not the lengths.");
    if (ends[i] > rows)
      reject("cu_seqlens_", side, " reaches ", ends[i], " at entry ", i, ", but ", side,
             " has only ", rows, " rows. Pass the boundaries of the rows given.");
    if (i > 0 && longest >= 0 && ends[i] - ends[i - 1] > longest)
      reject("max_seqlen_", side, " is ", longest, ", but sequence ", i - 1, " has ",
             ends[i] - ends[i - 1], " tokens. Raise it, or leave it out.");
  }
  return ends;
}

i64 slots_in_use(const Attention& call, i64 sequence) {
  const i64 capacity = call.k.size[1] * (call.block_table ? call.block_table.size[1] : 1);
  if (!call.kv_lens) return capacity;
  const i64 length = call.kv_lens.index(sequence);
  if (length < 0 || length > capacity)
    reject("kv_lens[", sequence, "] is ", length, ", outside 0 to the cache's capacity of ",
           capacity, ". Pass the number of slots in use, the new tokens included.");
  if (call.max_seqlen_k >= 0 && length > call.max_seqlen_k)
    reject("max_seqlen_k is ", call.max_seqlen_k, ", but kv_lens[", sequence, "] is ", length,
           ". Raise it, or leave it out.");
  return length;
}

}  // namespace

Planner::Planner(const Attention& call) {
  if (call.cu_seqlens_q)
    add_packed(call);
  else
    add_batch(call);
  if (call.block_table) list_pages(call);
}

Plan Planner::plan() const {
  return {sequences_.data(), i64(sequences_.size()), idle_.data(), i64(idle_.size())};
}

void Planner::add_packed(const Attention& call) {
  const auto q = boundaries(call.cu_seqlens_q, 'q', call.q.size[1], call.max_seqlen_q);
  std::vector<i64> k;
  if (!call.block_table) k = boundaries(call.cu_seqlens_k, 'k', call.k.size[1], call.max_seqlen_k);
  for (i64 s = 0; s + 1 < i64(q.size()); ++s) {
    const Range keys = call.block_table ? Range{0, slots_in_use(call, s)} : Range{k[s], k[s + 1]};
    sequences_.push_back(
        {s, 0, q[s + 1] - q[s], keys.size(), q[s], keys.begin, nullptr, nullptr, nullptr});
  }
  for (i64 slot = q.back(); slot < call.q.size[1]; ++slot) idle_.push_back({0, slot});
}

void Planner::add_batch(const Attention& call) {
  const i64 batch = call.q.size[0], queries = call.q.size[1];
  if (queries == 0) return;  // no memory bounds the batch of an empty tensor
  // Sequences point into slots_, so it must never move.
  if (call.key_mask) slots_.reserve(batch * (queries + call.k.size[1]));
  for (i64 b = 0; b < batch; ++b) {
    sequences_.push_back({b, b, queries, slots_in_use(call, b), 0, 0, nullptr, nullptr, nullptr});
    if (call.key_mask) drop_padding(call, sequences_.back());
  }
}

void Planner::drop_padding(const Attention& call, Sequence& sequence) {
  const i64 b = sequence.batch, length = sequence.keys;
  const std::size_t start = slots_.size();
  for (i64 slot = 0; slot < length; ++slot)
    if (*call.key_mask.at(b, slot)) slots_.push_back(std::int32_t(slot));
  const std::size_t middle = slots_.size();
  sequence.keys = middle - start;
  if (sequence.keys > 0 && slots_.back() - slots_[start] + 1 == sequence.keys)
    sequence.first_key = slots_[start];
  else
    sequence.key_slots = slots_.data() + start;

  if (call.left < 0 && call.right < 0 && !call.slopes) return;
  // The queries that remain are the last real keys, so they align bottom-right again.
  for (i64 i = 0; i < sequence.queries; ++i) {
    const i64 slot = i + length - sequence.queries;
    if (slot < 0 || *call.key_mask.at(b, slot))
      slots_.push_back(std::int32_t(i));
    else
      idle_.push_back({b, i});
  }
  sequence.queries = slots_.size() - middle;
  sequence.query_slots = slots_.data() + middle;
}

void Planner::list_pages(const Attention& call) {
  const i64 page_size = call.k.size[1], pages = call.k.size[0];
  pages_.reserve(sequences_.size() * call.block_table.size[1]);
  for (Sequence& sequence : sequences_) {
    sequence.pages = pages_.data() + pages_.size();
    for (i64 i = 0; i * page_size < sequence.keys; ++i) {
      const i64 page = call.block_table.index(sequence.number, i);
      if (page < 0 || page >= pages)
        reject("block_table[", sequence.number, ", ", i, "] is ", page, ", but k has ", pages,
               " pages. Every page that kv_lens reaches must be one of them.");
      pages_.push_back(page);
    }
  }
}

}  // namespace attnpin
