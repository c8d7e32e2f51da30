#include "documents.h"

#include <unordered_set>

#include "../reject.h"
#include "../shapes.h"

namespace attnpin {
namespace {

Range span_of(const Tensor& cu_seqlens, i64 sequence, i64 length) {
  const Range span{cu_seqlens.index(sequence), cu_seqlens.index(sequence + 1)};
  if ((sequence == 0 && span.begin != 0) || span.end < span.begin || span.end > length)
    reject("cu_seqlens goes from ", span.begin, " to ", span.end, " at entry ", sequence + 1,
           ". It must start at 0, never decrease, and end at or before ", length,
           ", the number of tokens. Pass running totals of the lengths.");
  return span;
}

}  // namespace

DocumentList::DocumentList(const Division& division, const Tensor& x, const Tensor& initial,
                           const Tensor& final) {
  const i64 batch = x.size[0], length = x.size[1];
  check(division, batch, length);
  const Tensor& states = initial ? initial : final;
  if (length == 0 && !(states && states.data) && !division.cu_seqlens) return;
  const i64 sequences = division.cu_seqlens ? division.cu_seqlens.size[0] - 1 : batch;
  require(!states || division.slots || states.size[0] == sequences,
          "there must be one state for each sequence");
  // One thread could overwrite a state before another has read it.
  require(!division.seq_idx || !initial || !initial.data || initial.data != final.data,
          "states can't be updated in place with seq_idx");
  tokens_.reserve(batch * length);  // documents point into it, so it must never move
  std::unordered_set<i64> taken;
  for (i64 s = 0; s < sequences; ++s) {
    const Range span =
        division.cu_seqlens ? span_of(division.cu_seqlens, s, length) : Range{0, length};
    i64 place = s;
    if (division.slots) {
      if (span.empty()) continue;
      place = division.slots.index(s);
      if (place < 0 || place >= states.size[0] || !taken.insert(place).second)
        reject("slots[", s, "] is ", place, ". Each sequence needs a slot of its own among the ",
               states.size[0], " of the pool.");
    }
    const bool resumes = initial && (!division.resumes || *division.resumes.at(s));
    add_sequence(division, division.cu_seqlens ? 0 : s, span, resumes ? place : -1,
                 final ? place : -1);
  }
}

Documents DocumentList::documents() const {
  return {list_.data(), i64(list_.size()), i64(tokens_.size())};
}

void DocumentList::add_sequence(const Division& division, i64 batch, Range slots, i64 initial,
                                i64 final) {
  Document open{batch, 0, tokens_.data() + tokens_.size(), initial, -1};
  for (i64 slot = slots.begin; slot < slots.end; ++slot) {
    if (division.mask && !*division.mask.at(batch, slot)) continue;
    const Tensor& ids = division.seq_idx;
    if (ids && open.count > 0 && ids.index(batch, slot) != ids.index(batch, tokens_.back())) {
      list_.push_back(open);
      open = {batch, 0, open.tokens + open.count, -1, -1};
    }
    tokens_.push_back(std::int32_t(slot));
    ++open.count;
  }
  open.final = final;
  if (open.count > 0 || open.initial >= 0 || final >= 0) list_.push_back(open);
}

}  // namespace attnpin
