#include "runtime.h"

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace attnpin {
namespace {

#if defined(__x86_64__)
constexpr std::uint64_t kDefaultMode = 0x1f80, kStatusBits = 0x3f;
std::uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kDefaultMode = 0, kStatusBits = 0;
std::uint64_t float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
// torch.set_flush_denormal does nothing on other processors.
constexpr std::uint64_t kDefaultMode = 0, kStatusBits = 0;
std::uint64_t float_mode() { return 0; }
void set_float_mode(std::uint64_t) {}
#endif

bool is_default(std::uint64_t mode) { return (mode & ~kStatusBits) == kDefaultMode; }

// OpenMP's threads don't survive a fork, and a child that waits for them hangs.
std::atomic<bool> forked{false};
const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

constexpr i64 kCacheLine = 64, kLargestKeptBlock = i64{4} << 20;

// Sanitizers can see an overrun only if each block has exactly the size asked for.
#if defined(__SANITIZE_ADDRESS__)
constexpr bool kReuseBlocks = false;
#else
constexpr bool kReuseBlocks = true;
#endif

struct Block {
  std::unique_ptr<void, decltype(&std::free)> memory{nullptr, &std::free};
  i64 bytes = 0;
};

struct ThreadState {
  std::vector<Block> blocks;
  std::size_t in_use = 0;
  int scopes = 0;
};

thread_local ThreadState state;

}  // namespace

KernelScope::KernelScope() : saved_mode_(float_mode()) {
  if (!is_default(saved_mode_)) set_float_mode(kDefaultMode);
  ++state.scopes;
}

KernelScope::~KernelScope() {
  if (!is_default(saved_mode_)) set_float_mode(saved_mode_);
  if (--state.scopes > 0) return;
  for (Block& block : state.blocks)
    if (block.bytes > kLargestKeptBlock) block = Block{};
}

void advise_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] i64 bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr i64 kHugePage = i64{2} << 20;
  if (bytes < 2 * kHugePage) return;
  const i64 address = reinterpret_cast<std::intptr_t>(memory), first = round_up(address, kHugePage);
  madvise(reinterpret_cast<void*>(first), (address + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

Scratch::Scratch(i64 count, i64 item_bytes) {
  ThreadState& thread = state;
  if (thread.in_use == thread.blocks.size()) thread.blocks.emplace_back();
  Block& block = thread.blocks[thread.in_use];
  i64 bytes;
  if (__builtin_mul_overflow(max(count, 1), item_bytes, &bytes)) throw std::bad_alloc();
  if (block.bytes < bytes || !kReuseBlocks) {
    block = Block{};
    void* memory = nullptr;
    if (posix_memalign(&memory, kCacheLine, bytes) != 0) throw std::bad_alloc();
    advise_huge_pages(memory, bytes);
    block.memory.reset(memory);
    block.bytes = bytes;
  }
  data_ = block.memory.get();
  ++thread.in_use;
}

Scratch::~Scratch() { --state.in_use; }

void run_tasks(int threads, i64 count, void (*task)(const void*, i64), const void* closure) {
  if (threads <= 1 || count <= 1 || forked) {
    KernelScope scope;
    for (i64 i = 0; i < count; ++i) task(closure, i);
    return;
  }
  std::atomic<i64> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  // Always the whole team, even for fewer tasks: OpenMP ends the threads that a region leaves out.
#pragma omp parallel num_threads(threads)
  {
    KernelScope scope;
    try {
      for (i64 i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(closure, i);
    } catch (...) {
      next = count;
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace attnpin
