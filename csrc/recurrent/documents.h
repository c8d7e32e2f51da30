// Turns padded, packed and pooled input into one list of documents, and checks every index in it.
#pragma once

#include <vector>

#include "../kernels.h"

namespace attnpin {

class DocumentList {
 public:
  // `x` starts with the dimensions [B, S]. Either tensor of states may be absent.
  DocumentList(const Division& division, const Tensor& x, const Tensor& initial,
               const Tensor& final);
  DocumentList(const DocumentList&) = delete;

  Documents documents() const;

 private:
  void add_sequence(const Division& division, i64 batch, Range slots, i64 initial, i64 final);

  std::vector<Document> list_;
  std::vector<std::int32_t> tokens_;
};

}  // namespace attnpin
