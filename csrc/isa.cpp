#include "isa.h"

namespace attnpin {

// clang-format off
namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
// clang-format on

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", &avx512::kernels, false});
      // The instruction doubles throughput on AMD. Intel's is no faster than two FMAs.
      if (__builtin_cpu_supports("avx512bf16") && avx512::kernels.pairs_are_exact())
        sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(),
                    {"avx512_bf16", &avx512::kernels, true});
    }
    sets.push_back({"avx2", &avx2::kernels, false});
  }
#elif defined(__aarch64__)
  sets.push_back({"neon", &neon::kernels, false});
#endif
  sets.push_back({"portable", &portable::kernels, false});
  return sets;
}

}  // namespace attnpin
