// The builds of the kernels that this processor can run.
#pragma once

#include <vector>

#include "kernels.h"

namespace attnpin {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
  bool bf16_pairs;
};

// Fastest first.
std::vector<InstructionSet> instruction_sets();

}  // namespace attnpin
