// Runs every kernel on fixed inputs and prints a digest of each result, once per instruction set.
// It needs no Python, so that an emulator can run another processor's build.
#include <cstdio>
#include <cstring>
#include <deque>
#include <string>
#include <vector>

#include "attention/plan.h"
#include "isa.h"
#include "recurrent/documents.h"
#include "shapes.h"

using namespace attnpin;

namespace {

class Run {
 public:
  Run(const InstructionSet& set, DType dtype)
      : set_(set), kernels_(*set.kernels), context_{2, set.bf16_pairs}, dtype_(dtype) {}

  void attention(i64 queries, i64 dim, bool features) {
    const i64 batch = 2, keys = 210, heads = 4, value_dim = dim + 3;
    Attention call{};
    call.q = random({batch, queries, heads, dim});
    call.k = random({batch, keys, 2, dim}), call.v = random({batch, keys, 2, value_dim});
    call.max_seqlen_q = call.max_seqlen_k = call.left = -1;
    call.scale = 0.2f;
    if (features) {
      call.left = 120, call.softcap = 3.0f;
      call.sinks = random({heads}, DType::f32), call.slopes = random({batch, heads}, DType::f32);
      call.bias = random({batch, heads, queries, keys});
      call.mask = flags({batch, heads, queries, keys}), call.key_mask = flags({batch, keys});
    }
    call.out = zeros({batch, queries, heads, value_dim}, dtype_);
    call.lse = zeros({batch, heads, queries}), call.statistics = zeros({batch, heads, queries, 2});
    const AttentionGradients grad{
        random({batch, queries, heads, value_dim}), random({batch, heads, queries}, DType::f32),
        zeros({batch, queries, heads, dim}),        zeros({batch, keys, 2, dim}),
        zeros({batch, keys, 2, value_dim}),         zeros({batch, heads, queries})};
    check(call, grad);
    const Planner planner(call);
    kernels_.attention(context_, call, planner.plan());
    kernels_.attention_backward(context_, call, planner.plan(), grad);
    report("attention", {call.out, call.lse, grad.q, grad.k, grad.v, grad.sinks});
  }

  void matmul(i64 rows, bool by_columns) {
    const i64 depth = 300, width = 75;
    Matmul call{random({1, rows, depth}), random({1, depth, width}),
                zeros({1, rows, width}, dtype_), random({width})};
    if (by_columns) call.b.stride[1] = call.b.stride[2], call.b.stride[2] *= depth;
    check(call);
    kernels_.matmul(context_, call);
    report("matmul", {call.out});
  }

  void sums() {
    const i64 count = 30, height = 9, length = 75;
    const Tensor a = random({count, height}), b = random({count, length});
    const Tensor spoiled = zeros({1}, DType::i32), ends = zeros({1}, DType::i64);
    *ends.at<i64>(0) = count;
    const ProductSums products{zeros({1, height, length}, DType::i64), spoiled, a, b,
                               zeros({count}, DType::i64),             ends};
    const RowSums rows{zeros({1, length}, DType::i64), spoiled, b, b, Tensor{}};
    check(products), check(rows);
    kernels_.add_products(context_, products), kernels_.add_rows(context_, rows);
    report("sums", {products.sums, rows.sums, spoiled});
  }

  void rows() {
    const i64 count = 3, length = 1001;
    const Tensor x = random({count, length}), sums = zeros({count});
    kernels_.row_sum(context_, x, sums);
    const Norm norm{x, random({length}), random({length}), 1e-5f, 1.0f, true};
    const Tensor normed = zeros({count, length}, dtype_);
    kernels_.norm(context_, norm, Tensor{}, Tensor{}, normed);
    const Logprobs call{x, zeros({count}, DType::i64), zeros({count, 2}), 0.7f};
    const Tensor logprobs = zeros({count}), dlogits = zeros({count, length}, dtype_);
    kernels_.logprobs(context_, call, logprobs);
    kernels_.logprobs_backward(context_, call, sums, dlogits);
    report("rows", {sums, normed, logprobs, dlogits});
  }

  void fused() {
    const i64 count = 4, length = 75;
    const auto given = [&] { return random({count, length}); };
    const auto made = [&] { return zeros({count, length}, dtype_); };
    const Norm norm{made(), random({length}), Tensor{}, 1e-5f, 0.0f, false};
    const Tensor normed = made();
    kernels_.norm(context_, norm, given(), given(), normed);
    const NormGradients grad{given(), given(), made(), zeros({length}), zeros({length})};
    kernels_.norm_backward(context_, norm, grad);
    report("added_norm", {norm.x, normed, grad.x, grad.weight, grad.bias});

    Gated gated{given(), given(), made(), Tensor{}, Tensor{}};
    kernels_.gated(context_, Activation::silu, gated);
    gated.dgate = made(), gated.dup = made();
    kernels_.gated(context_, Activation::silu, gated);
    report("gated", {gated.out, gated.dgate, gated.dup});

    const Rotation rotation{random({2, 3, 2, 44}),
                            random({2, 1, 2, 44}),
                            zeros({2, 3, 2, 44}, dtype_),
                            zeros({2, 1, 2, 44}, dtype_),
                            random({1, 2, 38}),
                            random({1, 2, 38}),
                            38,
                            false};
    kernels_.rotate(context_, rotation);
    report("rotate", {rotation.q_out, rotation.k_out});

    const Routing routing{random({2, 37}, DType::f32), zeros({2, 2}, dtype_),
                          zeros({2, 2}, DType::i64), true};
    const Tensor dlogits = zeros({2, 37}, dtype_), dots = zeros({2, 2});
    kernels_.route(context_, routing);
    kernels_.route_backward(context_, routing, dlogits);
    const Choices choices{random({2, length}), made(), zeros({2, 2}, DType::i64), routing.weights};
    for (i64 r = 0; r < count; ++r) *choices.places.at<i64>(r / 2, r % 2) = count - 1 - r;
    kernels_.spread_choices(context_, choices, given(), dots);
    kernels_.combine_choices(context_, choices);
    report("experts", {routing.weights, routing.chosen, dlogits, dots, choices.tokens});
  }

  void activation(Activation kind) {
    const Tensor x = random({1001}), y = zeros({1001}, dtype_), dx = zeros({1001}, dtype_);
    kernels_.activation(context_, kind, x, Tensor{}, y);
    kernels_.activation(context_, kind, x, random({1001}), dx);
    report("activation", {y, dx});
  }

  void scan(bool delta, bool decay_by_channel) {
    const i64 batch = 2, length = 90, heads = 4, rows = 37, columns = 43;
    const i64 decays = decay_by_channel ? rows : 1;
    const Scan call{random({batch, length, 2, rows}),
                    random({batch, length, 2, rows}),
                    random({batch, length, heads, columns}),
                    with_sign(random({batch, length, heads, decays}, DType::f32), true),
                    with_sign(random({batch, length, heads}, DType::f32), false),
                    delta ? Tensor{} : random({heads}, DType::f32),
                    random({batch, heads, rows, columns}, DType::f32),
                    0.3f,
                    delta,
                    delta};
    const Tensor out = zeros({batch, length, heads, columns}, dtype_);
    const Tensor final = zeros({batch, heads, rows, columns});
    const ScanGradients grad{random({batch, length, heads, columns}),
                             random({batch, heads, rows, columns}, DType::f32),
                             zeros({batch, length, 2, rows}),
                             zeros({batch, length, 2, rows}),
                             zeros({batch, length, heads, columns}, dtype_),
                             zeros({batch, length, heads, decays}),
                             zeros({batch, length, heads}),
                             zeros({batch, heads, rows, columns})};
    check(call, out, final), check(call, grad);
    const DocumentList list({flags({batch, length})}, call.v, call.initial, final);
    kernels_.scan(context_, call, list.documents(), out, final);
    kernels_.scan_backward(context_, call, list.documents(), grad);
    report("scan", {out, final, grad.q, grad.k, grad.v, grad.g, grad.beta, grad.initial});
  }

  void convolution(bool silu) {
    const i64 batch = 2, length = 170, channels = 301, taps = 4;
    const Convolution call{random({batch, length, channels}),
                           random({taps, channels}, DType::f32),
                           random({channels}, DType::f32),
                           random({batch, taps, channels}),
                           taps,
                           silu};
    const Tensor out = zeros({batch, length, channels}, dtype_);
    const Tensor final = zeros({batch, taps, channels}, dtype_);
    const ConvolutionGradients grad{random({batch, length, channels}),
                                    random({batch, taps, channels}),
                                    zeros({batch, length, channels}, dtype_),
                                    zeros({taps, channels}),
                                    zeros({channels}),
                                    zeros({batch, taps, channels}, dtype_)};
    check(call, out, final), check(call, grad);
    const DocumentList list({flags({batch, length})}, call.x, call.initial, final);
    kernels_.convolution(context_, call, list.documents(), out, final);
    kernels_.convolution_backward(context_, call, list.documents(), grad);
    report("convolution", {out, final, grad.x, grad.weight, grad.bias, grad.initial});
  }

 private:
  static i64 bytes(const Tensor& x) { return x.size[0] * x.stride[0]; }

  std::uint32_t next() { return (state_ = state_ * 6364136223846793005u + 1) >> 32; }

  Tensor zeros(const std::vector<i64>& shape, DType dtype = DType::f32) {
    Tensor x{nullptr, dtype, int(shape.size())};
    i64 stride = width(dtype);
    for (int dim = x.ndim - 1; dim >= 0; --dim)
      x.size[dim] = shape[dim], x.stride[dim] = stride, stride *= shape[dim];
    x.data = memory_.emplace_back(stride).data();
    return x;
  }

  Tensor random(const std::vector<i64>& shape) { return random(shape, dtype_); }

  // Either sign, from 1/4 to 4. Made from bits, so that no arithmetic can differ here.
  Tensor random(const std::vector<i64>& shape, DType dtype) {
    const Tensor x = zeros(shape, dtype);
    for (i64 at = 0; at < bytes(x); at += width(dtype)) {
      std::uint32_t bits = (next() & 0x81ffffffu) + (125u << 23);
      if (dtype == DType::bf16) bits >>= 16;
      if (dtype == DType::f16) bits = (next() & 0x8fffu) + (13u << 10);
      std::memcpy(x.data + at, &bits, width(dtype));
    }
    return x;
  }

  // Also a quarter of the size, which keeps a state bounded.
  static Tensor with_sign(const Tensor& x, bool negative) {
    for (i64 at = 0; at < bytes(x); at += 4) {
      std::uint32_t bits;
      std::memcpy(&bits, x.data + at, 4);
      bits = ((bits & 0x7fffffffu) - (2u << 23)) | (negative ? 0x80000000u : 0);
      std::memcpy(x.data + at, &bits, 4);
    }
    return x;
  }

  Tensor flags(const std::vector<i64>& shape) {
    const Tensor x = zeros(shape, DType::boolean);
    for (i64 at = 0; at < bytes(x); ++at) x.data[at] = next() % 5 != 0;
    return x;
  }

  void report(const char* what, const std::vector<Tensor>& results) {
    unsigned long long hash = 14695981039346656037u;  // FNV-1a
    for (const Tensor& x : results)
      for (i64 at = 0; at < bytes(x); ++at)
        hash = (hash ^ std::uint8_t(x.data[at])) * 1099511628211u;
    std::printf("%s %s-%d-%d %016llx\n", set_.name, what, int(dtype_), reports_++, hash);
  }

  const InstructionSet& set_;
  const Kernels& kernels_;
  const Context context_;
  const DType dtype_;
  std::deque<std::vector<char>> memory_;
  std::uint64_t state_ = 1;
  int reports_ = 0;
};

}  // namespace

int main() {
  for (const InstructionSet& set : instruction_sets())
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      Run run(set, dtype);
      for (const bool variant : {false, true}) {
        for (const i64 queries : {1, 3, 75}) run.attention(queries, variant ? 37 : 64, variant);
        for (const i64 rows : {1, 7, 40, 270}) run.matmul(rows, variant);
      }
      run.rows(), run.fused(), run.sums();
      for (int kind = 0; kind <= int(Activation::softplus); ++kind)
        run.activation(Activation(kind));
      run.scan(true, false), run.scan(true, true), run.scan(false, false);
      run.convolution(false), run.convolution(true);
    }
}
