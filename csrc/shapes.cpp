#include "shapes.h"

#include <stdexcept>
#include <string>

namespace attnpin {
namespace {

// Distances between tokens are held in 32 bits.
constexpr i64 kMostTokens = i64{1} << 29;

void require_of(const char* name, bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string(name) + " " + what);
}

void require_shape(const Tensor& x, const char* name, std::initializer_list<i64> shape) {
  bool fits = x.ndim == int(shape.size()), empty = false;
  int dim = 0;
  for (const i64 size : shape) fits &= x.size[dim++] == size, empty |= size == 0;
  require_of(name, fits, "has a shape that doesn't fit the other arguments");
  require_of(
      name, x.data || empty,
      "has no memory of its own. Pass a plain CPU tensor, not a fake, sharded or freed one.");
}

void require_indices(const Tensor& x, const char* name, std::initializer_list<i64> shape) {
  require_shape(x, name, shape);
  require_of(name, x.dtype == DType::i32 || x.dtype == DType::i64, "must be int32 or int64");
}

void require_below(const Tensor& x, const char* name, i64 end) {
  for (i64 i = 0; i < x.size[0]; ++i)
    for (i64 j = 0; j < x.size[1]; ++j)
      require_of(name, x.index(i, j) >= 0 && x.index(i, j) < end, "holds an index out of range");
}

void require_flags(const Tensor& x, const char* name, std::initializer_list<i64> shape) {
  require_shape(x, name, shape);
  require_of(name, x.dtype == DType::boolean, "must be boolean");
}

bool contiguous_along(const Tensor& x, int dim) {
  return x.stride[dim] == width(x.dtype) || x.size[dim] <= 1;
}

void require_sums(const Tensor& x, const char* name, const Tensor& like) {
  require_rows(x, name, {like.size[0], like.size[1], like.size[2], like.size[3]});
  require_of(name, x.dtype == DType::f32, "must be float32");
  for (i64 dim = 3, bytes = 4; dim >= 0 && x.data; bytes *= x.size[dim--])
    require_of(name, x.size[dim] == 1 || x.stride[dim] == bytes, "must be contiguous");
}

void require_totals(const Tensor& sums, const Tensor& spoiled, std::initializer_list<i64> shape) {
  require_shape(sums, "sums", shape);
  require_shape(spoiled, "spoiled", {1});
  require(sums.dtype == DType::i64 && contiguous_along(sums, sums.ndim - 1) &&
              spoiled.dtype == DType::i32,
          "sums must be int64, with contiguous rows, and spoiled int32");
}

void require_float32_rows(const Tensor& x, const char* name, std::initializer_list<i64> shape) {
  require_rows(x, name, shape);
  require_float32(x, name, shape);
}

i64 check_layout(const Attention& call) {
  const i64 batch = call.q.size[0];
  const i64 sequences = call.cu_seqlens_q ? call.cu_seqlens_q.size[0] - 1 : batch;
  if (call.cu_seqlens_q) {
    require(batch == 1 && sequences >= 0 && !call.mask && !call.bias && !call.key_mask,
            "packed queries need a boundary, and take no mask, bias or key_mask");
    require_indices(call.cu_seqlens_q, "cu_seqlens_q", {sequences + 1});
    if (!call.block_table) require_indices(call.cu_seqlens_k, "cu_seqlens_k", {sequences + 1});
  }
  if (call.block_table) {
    require(!call.key_mask, "pages take no key_mask");
    require_indices(call.block_table, "block_table", {sequences, call.block_table.size[1]});
  } else {
    require(call.k.size[0] == batch, "q and k must have the same batch size");
  }
  if (call.kv_lens) require_indices(call.kv_lens, "kv_lens", {sequences});
  if (call.key_mask) require_flags(call.key_mask, "key_mask", {batch, call.k.size[1]});
  return sequences;
}

}  // namespace

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

void require_floats(const Tensor& x, const char* name, std::initializer_list<i64> shape) {
  require_shape(x, name, shape);
  require_of(name, x.dtype <= DType::f16, "must be float32, bfloat16 or float16");
}

void require_rows(const Tensor& x, const char* name, std::initializer_list<i64> shape) {
  require_floats(x, name, shape);
  require_of(name, contiguous_along(x, x.ndim - 1) || !x.data,
             "must be contiguous in its last dimension");
}

void require_float32(const Tensor& x, const char* name, std::initializer_list<i64> shape) {
  require_shape(x, name, shape);
  require_of(name, x.dtype == DType::f32, "must be float32");
}

void check(const Attention& call) {
  const auto [b, q, h, d] = call.q.size;
  const i64 g = call.k.size[2], e = call.v.size[3];
  require_rows(call.q, "q", {b, q, h, d});
  require_rows(call.k, "k", {call.k.size[0], call.k.size[1], g, d});
  require_rows(call.v, "v", {call.k.size[0], call.k.size[1], g, e});
  require_rows(call.out, "out", {b, q, h, e});
  require(call.k.dtype == call.q.dtype && call.v.dtype == call.q.dtype,
          "q, k and v must have one dtype");
  require(h > 0 && g > 0 && h % g == 0, "k's heads must divide q's");
  require(d > 0 && e > 0, "head dimensions must be at least 1");
  const i64 sequences = check_layout(call), pages = call.block_table ? call.block_table.size[1] : 1;
  require(q <= kMostTokens && double(call.k.size[1]) * double(pages) <= double(kMostTokens),
          "q and k may each have at most 2**29 tokens in a row. Split the input.");
  const i64 k = call.k.size[1] * pages;
  if (call.sinks) require_float32(call.sinks, "sinks", {h});
  if (call.slopes) require_float32(call.slopes, "alibi_slopes", {sequences, h});
  if (call.mask) require_flags(call.mask, "mask", {b, h, q, k});
  if (call.bias) require_floats(call.bias, "bias", {b, h, q, k});
  if (call.lse) require_float32(call.lse, "lse", {b, h, q});
  if (call.statistics) require_float32(call.statistics, "statistics", {b, h, q, 2});
}

void check(const Attention& call, const AttentionGradients& grad) {
  check(call);
  require(call.statistics && !call.block_table, "gradients need statistics, and take no pages");
  const auto [b, q, h, e] = call.out.size;
  require_rows(grad.out, "the gradient of out", {b, q, h, e});
  require(grad.out.dtype == call.q.dtype, "the gradient of out must have q's dtype");
  if (grad.lse) require_float32(grad.lse, "the gradient of lse", {b, h, q});
  if (grad.sinks) require_float32(grad.sinks, "the gradient of sinks", {b, h, q});
  require_sums(grad.q, "the gradient of q", call.q);
  require_sums(grad.k, "the gradient of k", call.k);
  require_sums(grad.v, "the gradient of v", call.v);
}

void check(const Matmul& call) {
  const i64 batch = call.a.size[0], m = call.a.size[1], k = call.a.size[2], n = call.b.size[2];
  require_floats(call.a, "a", {batch, m, k});
  require_floats(call.b, "b", {batch, k, n});
  require_rows(call.out, "out", {batch, m, n});
  if (call.bias) require_rows(call.bias, "bias", {n});
  require(k > 0 && call.a.dtype == call.b.dtype, "a and b must have one dtype and some terms");
  for (const Tensor* x : {&call.a, &call.b})
    require(contiguous_along(*x, 1) || contiguous_along(*x, 2),
            "a and b must be contiguous along their rows or their columns");
}

void check(const Norm& call, const Tensor& first, const Tensor& second, const Tensor& out) {
  const i64 rows = call.x.size[0], length = call.x.size[1];
  require_rows(call.x, "x", {rows, length});
  require_rows(out, "out", {rows, length});
  if (first) require_rows(first, "a term", {rows, length});
  if (first) require_rows(second, "a term", {rows, length});
  if (call.weight) require_rows(call.weight, "weight", {length});
  if (call.bias) require_rows(call.bias, "bias", {length});
}

void check(const Norm& call, const NormGradients& grad) {
  check(call, grad.out, grad.carried ? grad.carried : grad.out, grad.x);
  require(bool(grad.out), "the gradient of out must be given");
  if (grad.weight) require_rows(grad.weight, "the gradient of weight", {call.x.size[1]});
  if (grad.bias) require_rows(grad.bias, "the gradient of bias", {call.x.size[1]});
}

void check(const ProductSums& call) {
  const i64 groups = call.sums.size[0], rows = call.a.size[0];
  require_rows(call.a, "a", {rows, call.a.size[1]});
  require_rows(call.b, "b", {rows, call.b.size[1]});
  require(call.a.dtype == call.b.dtype, "a and b must have one dtype");
  require_totals(call.sums, call.spoiled, {groups, call.a.size[1], call.b.size[1]});
  require_indices(call.places, "places", {rows});
  require_indices(call.ends, "ends", {groups});
  for (i64 group = 0, last = 0; group < groups; last = call.ends.index(group++))
    require(last <= call.ends.index(group) && call.ends.index(group) <= rows,
            "ends must never decrease, nor pass the last row");
}

void check(const RowSums& call) {
  const i64 rows = call.terms.size[0], length = call.terms.size[1];
  require_rows(call.terms, "terms", {rows, length});
  if (call.factors) require_rows(call.factors, "factors", {rows, length});
  require_totals(call.sums, call.spoiled, {call.targets ? call.sums.size[0] : 1, length});
  if (call.targets) require_indices(call.targets, "targets", {rows});
  for (i64 r = 0; call.targets && r < rows; ++r)
    require(call.targets.index(r) >= 0 && call.targets.index(r) < call.sums.size[0],
            "targets holds an index out of range");
}

void check(const Gated& call) {
  const i64 rows = call.gate.size[0], length = call.gate.size[1];
  for (const Tensor* x : {&call.gate, &call.up, &call.out})
    require_rows(*x, "a gate's tensor", {rows, length});
  if (!call.dgate) return;
  for (const Tensor* x : {&call.dgate, &call.dup})
    require_rows(*x, "a gate's gradient", {rows, length});
}

void check(const Rotation& call) {
  const auto [b, h, s, d] = call.q.size;
  for (const Tensor* x : {&call.q, &call.q_out}) require_rows(*x, "q", {b, h, s, d});
  for (const Tensor* x : {&call.k, &call.k_out}) require_rows(*x, "k", {b, call.k.size[1], s, d});
  const i64 entries = call.cos.size[0] == 1 ? 1 : b, angles = call.cos.size[2];
  require_rows(call.cos, "cos", {entries, s, angles});
  require_rows(call.sin, "sin", {entries, s, angles});
  require(call.span % 2 == 0 && call.span <= d && (angles == call.span || 2 * angles == call.span),
          "the span must be even, within a head, and once or twice the number of angles");
}

void check(const Routing& call) {
  const i64 tokens = call.chances.size[0], experts = call.chances.size[1];
  const i64 choices = call.chosen.size[1];
  require_float32_rows(call.chances, "chances", {tokens, experts});
  require_rows(call.weights, "weights", {tokens, choices});
  require_indices(call.chosen, "chosen", {tokens, choices});
  require(call.chosen.dtype == DType::i64, "chosen must be int64");
  require(choices >= 1 && choices <= experts, "a token must choose from one to all experts");
}

void check(const Routing& call, const Tensor& out) {
  check(call);
  require_rows(out, "out", {call.chances.size[0], call.chances.size[1]});
  require_below(call.chosen, "chosen", call.chances.size[1]);
}

void check_sorting(const Tensor& chosen, const Tensor& places, const Tensor& ends) {
  require_indices(chosen, "chosen", {chosen.size[0]});
  require_indices(places, "places", {chosen.size[0]});
  require_indices(ends, "ends", {ends.size[0]});
  require(places.dtype == DType::i64 && ends.dtype == DType::i32,
          "places must be int64, and ends int32");
  require(chosen.size[0] <= kMostTokens, "there may be at most 2**29 choices. Split the input.");
}

void check(const Choices& call, const Tensor& others, const Tensor& dots) {
  const i64 tokens = call.tokens.size[0], length = call.tokens.size[1];
  const i64 choices = call.places.size[1];
  require_rows(call.tokens, "tokens", {tokens, length});
  require_indices(call.places, "places", {tokens, choices});
  require(choices >= 1, "a token must have a choice");
  require_rows(call.rows, "rows", {tokens * choices, length});
  if (call.weights) require_rows(call.weights, "weights", {tokens, choices});
  if (others) require_rows(others, "rows", {tokens * choices, length});
  if (others) require_rows(dots, "dots", {tokens, choices});
  require_below(call.places, "places", tokens * choices);
}

void check(const Elementwise& call) {
  const i64* size = call.a.size;
  const i64 room = call.places ? call.out.size[0] : size[0];
  require_rows(call.a, "a", {size[0], size[1], size[2], size[3]});
  if (call.b) require_rows(call.b, "b", {size[0], size[1], size[2], size[3]});
  require_rows(call.out, "out", {room, size[1], size[2], size[3]});
  if (!call.places) return;
  require_indices(call.places, "places", {size[0]});
  for (i64 i = 0; i < size[0]; ++i)
    require(call.places.index(i) >= 0 && call.places.index(i) < room, "an index is out of range");
}

void check(const Logprobs& call) {
  const i64 rows = call.logits.size[0], vocabulary = call.logits.size[1];
  require_rows(call.logits, "logits", {rows, vocabulary});
  require_indices(call.tokens, "tokens", {rows});
  require_float32(call.statistics, "statistics", {rows, 2});
  for (i64 r = 0; r < rows; ++r)
    if (const i64 token = call.tokens.index(r); token < 0 || token >= vocabulary)
      throw std::invalid_argument("tokens holds " + std::to_string(token) +
                                  ", outside the vocabulary of " + std::to_string(vocabulary) +
                                  ". Replace padding and ignored labels, such as -100, by any real "
                                  "token, and mask the result.");
}

void check(const Division& division, i64 batch, i64 length) {
  require(length <= kMostTokens, "a row may have at most 2**29 tokens. Split the input.");
  const i64 sequences = division.cu_seqlens ? division.cu_seqlens.size[0] - 1 : batch;
  if (division.cu_seqlens) {
    require(batch == 1 && sequences >= 0, "cu_seqlens needs a batch of one, and a boundary");
    require_indices(division.cu_seqlens, "cu_seqlens", {sequences + 1});
  }
  if (division.mask) require_flags(division.mask, "mask", {batch, length});
  if (division.seq_idx) require_indices(division.seq_idx, "seq_idx", {batch, length});
  if (division.slots) require_indices(division.slots, "slots", {sequences});
  if (division.resumes) require_flags(division.resumes, "resumes", {sequences});
}

void check(const Scan& call, const Tensor& out, const Tensor& final) {
  const auto [b, s, h, v] = call.v.size;
  const i64 g = call.k.size[2], k = call.k.size[3];
  require_rows(call.q, "q", {b, s, g, k});
  require_rows(call.k, "k", {b, s, g, k});
  require_rows(call.v, "v", {b, s, h, v});
  require_rows(out, "out", {b, s, h, v});
  require(h > 0 && g > 0 && h % g == 0, "k's heads must divide v's");
  require(k > 0 && v > 0, "head dimensions must be at least 1");
  require_float32_rows(call.g, "g", {b, s, h, call.g.size[3] == 1 ? 1 : k});
  require_float32(call.beta, "beta", {b, s, h});
  if (call.skip) require_float32(call.skip, "skip", {h});
  const i64 states = call.initial ? call.initial.size[0] : final.size[0];
  for (const Tensor* state : {&call.initial, &final})
    if (*state) require_float32_rows(*state, "the state", {states, h, k, v});
}

void check(const Scan& call, const ScanGradients& grad) {
  check(call, grad.out, grad.final);
  check(call, grad.v, grad.initial);
  require(bool(grad.initial) == bool(call.initial), "a state and its gradient go together");
  const auto [b, s, h, decays] = call.g.size;
  const i64 parts = grad.q.size[2];
  require(parts > 0 && h % parts == 0 && parts % call.k.size[2] == 0,
          "the gradients of q and k must be split evenly within groups");
  require_float32_rows(grad.q, "the gradient of q", {b, s, parts, call.k.size[3]});
  require_float32_rows(grad.k, "the gradient of k", {b, s, parts, call.k.size[3]});
  require_float32_rows(grad.g, "the gradient of g", {b, s, h, decays});
  require_float32(grad.beta, "the gradient of beta", {b, s, h});
}

void check(const Convolution& call, const Tensor& out, const Tensor& final) {
  const i64 b = call.x.size[0], s = call.x.size[1], c = call.x.size[2], w = call.weight.size[0];
  require_rows(call.x, "x", {b, s, c});
  require_rows(out, "out", {b, s, c});
  require_float32_rows(call.weight, "weight", {w, c});
  if (call.bias) require_float32_rows(call.bias, "bias", {c});
  require(c > 0 && w > 0 && call.kept >= w - 1 && call.kept <= kMostTokens,
          "a convolution needs channels, weights, and a state that spans its window");
  const i64 states = call.initial ? call.initial.size[0] : final.size[0];
  for (const Tensor* state : {&call.initial, &final})
    if (*state) require_rows(*state, "the state", {states, call.kept, c});
}

void check(const Convolution& call, const ConvolutionGradients& grad) {
  check(call, grad.out, grad.final);
  check(call, grad.x, grad.initial);
  require(bool(grad.initial) == bool(call.initial), "a state and its gradient go together");
  const i64 w = call.weight.size[0], c = call.weight.size[1];
  require_float32_rows(grad.weight, "the gradient of weight", {w, c});
  require_float32_rows(grad.bias, "the gradient of bias", {c});
}

}  // namespace attnpin
