// Divides the forward pass among threads. No choice made here changes any bits.
#pragma once

#include "prefill.h"

namespace attnpin::ATTNPIN_ISA {

// Below this many multiply-adds, waking other threads costs more than it saves.
constexpr double kSerialWork = 1 << 16;

// Roughly, the multiply-adds of one head's forward pass.
inline double head_work(const Head& head) {
  if (head.rows().empty()) return 0;
  const i64 keys = min(head.sequence.keys, head.left + head.right + 1);
  return double(head.rows().size()) * double(keys + 1) *
         double(head.call.k.size[3] + head.call.v.size[3]);
}

inline double total_work(const Attention& call, const Plan& plan) {
  double work = 0;
  for (i64 s = 0; s < plan.count; ++s) work += head_work(Head{call, plan.sequences[s], 0});
  return work * double(call.k.size[2]);
}

// How many key/value heads a decoding task takes together.
inline i64 heads_per_decode(const Attention& call, const Plan& plan, int threads) {
  if (call.k.stride[2] > call.k.stride[1]) return 1;
  i64 heads = min(call.k.size[2], Decode::kMostHeads);
  while (heads > 1 && (call.k.size[2] % heads != 0 ||
                       (threads > 1 && plan.count * (call.k.size[2] / heads) < 2 * threads)))
    --heads;
  return heads;
}

// The rows of a prefill task: many, to pack k and v seldom, yet few enough to share out the work.
inline i64 band_rows(const Head& head, double work, int threads) {
  const i64 blocks = ceil_div(head.rows().size(), kBlockRows);
  const i64 for_threads = threads > 1 ? i64(8 * threads * head_work(head) / work + 0.5) : 1;
  return ceil_div(blocks, max(ceil_div(blocks, 16), for_threads)) * kBlockRows;
}

inline void finish_idle(const Attention& call, const Plan& plan, Range some) {
  for (i64 i = some.begin; i < some.end; ++i)
    for (i64 h = 0; h < call.q.size[2]; ++h) {
      const Row row{plan.idle[i].batch, plan.idle[i].slot, h, 0};
      finish_row(call, row, top_score(call, row, -kInfinity), 0.0f, nullptr);
    }
}

inline void attention(const Context& context, const Attention& call, const Plan& plan) {
  const KernelScope scope;
  const i64 kv_heads = call.k.size[2], group = call.q.size[2] / kv_heads;
  const double work = total_work(call, plan);
  const int threads = work < kSerialWork ? 1 : context.threads;
  const i64 together = heads_per_decode(call, plan, threads);
  const Scratch task_ends(plan.count, sizeof(i64));
  i64* ends = task_ends.data<i64>();
  i64 tasks = 0, tokens = 0;
  bool only_decoding = true;
  for (i64 s = 0; s < plan.count; ++s) {
    const Head head{call, plan.sequences[s], 0};
    const i64 rows = head.rows().size();
    if (rows > kFewRows)
      tasks += kv_heads * ceil_div(rows, band_rows(head, work, threads));
    else if (rows > 0)
      tasks += kv_heads / together;
    ends[s] = tasks;
    tokens += plan.sequences[s].keys;
    only_decoding &= rows <= kFewRows;
  }
  // Past a fixed allowance, all threads' scratch memory is 1.5 times the size of q, k, v and out.
  const i64 elements = (tokens * kv_heads + call.q.size[0] * call.q.size[1] * call.q.size[2]) *
                       (call.k.size[3] + call.v.size[3]);
  const i64 budget = max(1 << 20, elements * width(call.q.dtype) * 3 / 8 / threads);
  const bool share_each =
      only_decoding && tasks < threads && work > 8 * kSerialWork * double(tasks);

  // Padding goes last, where it fills the time that threads would wait for the slowest.
  constexpr i64 kIdleShare = 128;
  parallel_for(
      share_each ? 1 : threads, tasks + ceil_div(plan.idle_count, kIdleShare), [&](i64 task) {
        if (task >= tasks)
          return finish_idle(call, plan, Range{0, plan.idle_count}.piece(task - tasks, kIdleShare));
        i64 s = 0;
        for (i64 last = plan.count - 1; s < last;) {
          const i64 middle = (s + last) / 2;
          ends[middle] > task ? last = middle : s = middle + 1;
        }
        const Sequence& sequence = plan.sequences[s];
        const Range rows{0, sequence.queries * group};
        task -= s > 0 ? ends[s - 1] : 0;
        if (rows.size() <= kFewRows)
          return Decode(Head{call, sequence, task * together}, together, rows)
              .run(dot_words(context, call.q.dtype), share_each ? threads : 1);
        // Later bands first: under a causal mask they take longest.
        const i64 length = band_rows(Head{call, sequence, 0}, work, threads);
        const i64 bands = ceil_div(rows.size(), length);
        prefill(context, Head{call, sequence, task % kv_heads},
                rows.piece(bands - 1 - task / kv_heads, length), budget);
      });
}

}  // namespace attnpin::ATTNPIN_ISA
