// What the kernels take, and the table of them that each instruction set's build fills in.
// Shapes: B batch, Q queries, K key slots, H query heads, G key/value heads, D and E head sizes.
#pragma once

#include "runtime.h"

namespace attnpin {

// Packed tensors come as one batch entry, and pages as the batch of k and v.
struct Attention {
  Tensor q, k, v;     // [B, Q, H, D], [B, K, G, D], [B, K, G, E]; last dimension contiguous
  Tensor sinks;       // [H] float32
  Tensor slopes;      // [sequences, H] float32
  Tensor mask, bias;  // [B, H, Q, K]
  Tensor key_mask, kv_lens, block_table, cu_seqlens_q, cu_seqlens_k;
  i64 max_seqlen_q, max_seqlen_k;  // -1 if not given
  i64 left, right;                 // how far a query sees; -1 is unlimited
  float scale, softcap;
  Tensor out;  // [B, Q, H, E], in q's dtype or float32
  Tensor lse;  // [B, H, Q] float32, optional
  // [B, H, Q, 2] float32: a row's largest score, and 1 / its sum of weights (0 if it saw no
  // key). The backward pass needs both: a large bias would swallow the sum's part of lse.
  Tensor statistics;
};

struct AttentionGradients {
  Tensor out, lse;  // given; lse is optional
  Tensor q, k, v;   // float32, contiguous
  Tensor sinks;     // [B, H, Q] float32, each row's share
};

// One sequence with its padding taken out. Query i stands at key position i + keys - queries.
struct Sequence {
  i64 number;  // among the call's sequences
  i64 batch;   // in q
  i64 queries, keys;
  i64 first_query, first_key;  // where its tokens start, unless listed below
  const std::int32_t* query_slots;
  const std::int32_t* key_slots;
  const i64* pages;
};

struct Token {
  i64 batch, slot;
};

struct Plan {
  const Sequence* sequences;
  i64 count;
  const Token* idle;  // queries in no sequence
  i64 idle_count;
};

// out[b] = a[b] @ b[b] + bias. Each of a and b is contiguous along one of its last two dimensions.
struct Matmul {
  Tensor a, b, out;  // [B, M, K], [B, K, N], [B, M, N]
  Tensor bias;       // [N], optional
};

// sums[x] += a[run].T @ b[run], on the grid, for each run of rows in group x.
struct ProductSums {
  Tensor sums;     // [X, M, N] int64
  Tensor spoiled;  // [1] int32, set if anything is out of range or not finite
  Tensor a, b;     // [R, M], [R, N]
  Tensor places;   // [R]; neighbours with one quotient by 256 are a run
  Tensor ends;     // [X]
};

// sums[targets[r]] += terms[r] * factors[r], on the grid.
struct RowSums {
  Tensor sums, spoiled;   // [X, N] int64, and as above
  Tensor terms, factors;  // [R, N]; factors are optional
  Tensor targets;         // [R], optional
};

struct Norm {
  Tensor x;             // [R, N]
  Tensor weight, bias;  // [N], optional
  float eps, weight_offset;
  bool center;
};

struct NormGradients {
  Tensor out, carried;     // given; carried is optional, and is added to x's
  Tensor x, weight, bias;  // the last two are optional
};

// out = activation(gate) * up. All are [R, N].
struct Gated {
  Tensor gate, up, out;
  Tensor dgate, dup;  // optional; with them, out holds its gradient
};

// Turns each pair of elements half a span apart.
struct Rotation {
  Tensor q, k, q_out, k_out;  // [B, H or G, S, D]
  Tensor cos, sin;            // [B or 1, S, span or span / 2]
  i64 span;                   // the elements after it are copied
  bool transposed;            // for the gradient
};

// T tokens, each with C choices among X experts.
struct Routing {
  Tensor chances;          // [T, X] float32; `route` first scales each row to a sum of 1
  Tensor weights, chosen;  // [T, C]
  bool normalize;          // the weights too
};

struct Choices {
  Tensor tokens, rows;     // [T, N], [T * C, N]
  Tensor places, weights;  // [T, C]: each choice's row, and its optional factor
};

enum class Activation { silu, sigmoid, gelu, gelu_tanh, softplus };

enum class Arithmetic { copy, negate, add, subtract, multiply };

// All have four dimensions, the last contiguous, and any float dtypes.
struct Elementwise {
  Arithmetic kind;
  Tensor a, b, out;  // b is for the kinds that take two
  Tensor places;     // optional: where along out's first dimension each of a's entries goes
};

struct Logprobs {
  Tensor logits;      // [R, V]
  Tensor tokens;      // [R], all within V
  Tensor statistics;  // [R, 2] float32: the largest tempered logit, and the log of the sum after it
  float temperature;
};

// How a recurrent operator's [B, S] slots divide into N sequences. All are optional.
struct Division {
  Tensor mask;        // [B, S], false for padding
  Tensor seq_idx;     // [B, S]; the state starts again where this changes
  Tensor cu_seqlens;  // [N + 1], for a batch of one. Without it, each row is a sequence.
  Tensor slots;       // [N], each sequence's place among the states
  Tensor resumes;     // [N], false for a sequence that starts from zeros
};

// Tokens that one state passes through, with the padding taken out.
struct Document {
  i64 batch, count;
  const std::int32_t* tokens;
  i64 initial, final;  // its places among those states; -1 if it has none
};

struct Documents {
  const Document* list;
  i64 count, tokens;
};

// For each token, with a [K, V] state S for each head: S *= exp(g); S += k (beta (v - r))^T;
// out = scale q^T S + skip v. The delta rule has r = k^T S, and Mamba-2 has r = 0.
struct Scan {
  Tensor q, k, v;  // [B, S, G, K], [B, S, G, K], [B, S, H, V]
  Tensor g;        // [B, S, H, 1 or K] float32
  Tensor beta;     // [B, S, H] float32
  Tensor skip;     // [H] float32, optional
  Tensor initial;  // [states, H, K, V] float32, optional
  float scale;
  bool normalize;  // q and k, to unit length
  bool delta;
};

struct ScanGradients {
  Tensor out, final;  // given; final is optional
  Tensor q, k;        // [B, S, P, K] float32, each summed over H / P heads of one group
  Tensor v, g, beta, initial;
};

// Each channel on its own, over a token and the W - 1 before it.
struct Convolution {
  Tensor x;        // [B, S, C]
  Tensor weight;   // [W, C] float32
  Tensor bias;     // [C] float32, optional
  Tensor initial;  // [states, L, C], the last L >= W - 1 inputs; optional
  i64 kept;        // L
  bool silu;
};

struct ConvolutionGradients {
  Tensor out, final;  // given; final is optional
  Tensor x, weight, bias, initial;
};

struct Kernels {
  void (*attention)(const Context&, const Attention&, const Plan&);
  void (*attention_backward)(const Context&, const Attention&, const Plan&,
                             const AttentionGradients&);
  void (*matmul)(const Context&, const Matmul&);
  void (*row_sum)(const Context&, const Tensor& x, const Tensor& out);
  void (*norm)(const Context&, const Norm&, const Tensor& first, const Tensor& second,
               const Tensor& out);
  void (*norm_backward)(const Context&, const Norm&, const NormGradients&);
  void (*gated)(const Context&, Activation, const Gated&);
  void (*rotate)(const Context&, const Rotation&);
  void (*route)(const Context&, const Routing&);
  void (*route_backward)(const Context&, const Routing&, const Tensor& out);
  void (*sort_choices)(const Tensor& chosen, const Tensor& places, const Tensor& ends);
  void (*combine_choices)(const Context&, const Choices&);
  void (*spread_choices)(const Context&, const Choices&, const Tensor& others, const Tensor& dots);
  // With `grad`, gives the gradient of x.
  void (*activation)(const Context&, Activation, const Tensor& x, const Tensor& grad,
                     const Tensor& out);
  void (*logprobs)(const Context&, const Logprobs&, const Tensor& out);
  void (*logprobs_backward)(const Context&, const Logprobs&, const Tensor& grad, const Tensor& out);
  // `final` is optional, and may be `initial` itself. Padding's part of a result is not written.
  void (*scan)(const Context&, const Scan&, const Documents&, const Tensor& out,
               const Tensor& final);
  void (*scan_backward)(const Context&, const Scan&, const Documents&, const ScanGradients&);
  void (*convolution)(const Context&, const Convolution&, const Documents&, const Tensor& out,
                      const Tensor& final);
  void (*convolution_backward)(const Context&, const Convolution&, const Documents&,
                               const ConvolutionGradients&);
  void (*elementwise)(const Elementwise&);
  void (*add_products)(const Context&, const ProductSums&);
  void (*add_rows)(const Context&, const RowSums&);
  // Runs `rounds` of independent multiply-adds on each thread, and returns how many flops that was.
  double (*spin_fma)(const Context&, i64 rounds);
  // Sums a float32 vector as fast as memory allows.
  float (*read_memory)(const Context&, const Tensor& x);
  // Whether the two-products instruction rounds as two fused multiply-adds do.
  bool (*pairs_are_exact)();
};

}  // namespace attnpin
