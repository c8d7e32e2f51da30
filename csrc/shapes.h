// The last check before raw memory is touched. Python has already explained users' mistakes;
// these catch an operator that is called directly with tensors that don't fit together.
#pragma once

#include <initializer_list>

#include "kernels.h"

namespace attnpin {

// Each throws std::invalid_argument.
void require(bool holds, const char* what);
void require_floats(const Tensor& x, const char* name, std::initializer_list<i64> shape);
void require_rows(const Tensor& x, const char* name, std::initializer_list<i64> shape);
void require_float32(const Tensor& x, const char* name, std::initializer_list<i64> shape);

void check(const Attention& call);
void check(const Attention& call, const AttentionGradients& grad);
void check(const Matmul& call);
void check(const Norm& call, const Tensor& first, const Tensor& second, const Tensor& out);
void check(const Norm& call, const NormGradients& grad);
void check(const ProductSums& call);
void check(const RowSums& call);
void check(const Gated& call);
void check(const Rotation& call);
void check(const Routing& call);
void check(const Routing& call, const Tensor& out);
void check_sorting(const Tensor& chosen, const Tensor& places, const Tensor& ends);
void check(const Choices& call, const Tensor& others, const Tensor& dots);
void check(const Elementwise& call);
void check(const Logprobs& call);
void check(const Division& division, i64 batch, i64 length);
void check(const Scan& call, const Tensor& out, const Tensor& final);
void check(const Scan& call, const ScanGradients& grad);
void check(const Convolution& call, const Tensor& out, const Tensor& final);
void check(const Convolution& call, const ConvolutionGradients& grad);

}  // namespace attnpin
