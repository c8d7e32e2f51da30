// Threads and scratch memory.
#pragma once

#include "tensor.h"

namespace attnpin {

// What a call may use. Neither field changes any result's bits.
struct Context {
  int threads;
  bool bf16_pairs;  // multiply bfloat16 with the CPU's two-products instruction
};

void run_tasks(int threads, i64 count, void (*task)(const void*, i64), const void* closure);

// Runs task(0) to task(count - 1), handed out in order, under the default floating-point mode.
// An exception in a task is rethrown here.
template <class Task>
void parallel_for(int threads, i64 count, const Task& task) {
  run_tasks(
      threads, count, [](const void* closure, i64 i) { (*static_cast<const Task*>(closure))(i); },
      &task);
}

// Rounds to nearest and keeps subnormals while it lives, whatever torch.set_flush_denormal did
// to this thread. The outermost one also frees the thread's scratch memory if that grew large.
class KernelScope {
 public:
  KernelScope();
  ~KernelScope();
  KernelScope(const KernelScope&) = delete;

 private:
  std::uint64_t saved_mode_;
};

// Asks Linux to back large memory that is about to be filled with huge pages, as NumPy does.
// Faulting in fresh small pages can take as long as the attention that fills them.
void advise_huge_pages(void* memory, i64 bytes);

// Uninitialised memory, aligned to a cache line, from a stack that each thread keeps between
// calls: fresh pages would cost a small call more than its arithmetic.
class Scratch {
 public:
  explicit Scratch(i64 count, i64 item_bytes = sizeof(float));
  ~Scratch();
  Scratch(const Scratch&) = delete;

  template <class T = float>
  ATTNPIN_INLINE T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  void* data_;
};

}  // namespace attnpin
