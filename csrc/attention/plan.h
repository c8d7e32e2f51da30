// Reduces every layout to a list of unpadded sequences, checking each index value as it is read.
#pragma once

#include <vector>

#include "../kernels.h"

namespace attnpin {

class Planner {
 public:
  // Throws std::invalid_argument on a bad index value.
  explicit Planner(const Attention& call);
  Plan plan() const;

 private:
  void add_packed(const Attention& call);
  void add_batch(const Attention& call);
  void drop_padding(const Attention& call, Sequence& sequence);
  void list_pages(const Attention& call);

  std::vector<Sequence> sequences_;
  std::vector<Token> idle_;
  std::vector<std::int32_t> slots_;
  std::vector<i64> pages_;
};

}  // namespace attnpin
