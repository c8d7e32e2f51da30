// The Python module. Tensors arrive as (address, dtype code, shape, strides), or None.
#include <nanobind/nanobind.h>

#include <functional>
#include <utility>
#include <vector>

#include "attention/plan.h"
#include "isa.h"
#include "recurrent/documents.h"
#include "shapes.h"

namespace nb = nanobind;
using namespace attnpin;

namespace {

// With `most` 1 or 2, leading dimensions are folded together, for which they must be contiguous.
Tensor tensor(nb::handle view, int most = 4) {
  Tensor x;
  if (view.is_none()) return x;
  const auto fields = nb::borrow<nb::tuple>(view);
  const auto shape = nb::borrow<nb::tuple>(fields[2]), strides = nb::borrow<nb::tuple>(fields[3]);
  x.data = reinterpret_cast<char*>(nb::cast<std::uintptr_t>(fields[0]));
  x.dtype = DType(nb::cast<int>(fields[1]));
  const int given = int(shape.size());
  require(most <= 2 || (given >= 1 && given <= most), "a tensor must have 1 to 4 dimensions");
  x.ndim = most <= 2 ? most : given;
  for (int dim = 0; dim < x.ndim; ++dim) x.size[dim] = 1, x.stride[dim] = width(x.dtype);
  for (int from = given - 1; from >= 0; --from) {
    const int dim = int(max(0, from - given + x.ndim));
    const i64 size = nb::cast<i64>(shape[from]),
              stride = nb::cast<i64>(strides[from]) * width(x.dtype);
    if (size == 1) continue;  // its stride is arbitrary in torch
    if (x.size[dim] == 1) x.stride[dim] = stride;
    require(stride == x.stride[dim] * x.size[dim] || !x.data,
            "a tensor must be contiguous to fold");
    x.size[dim] *= size;
  }
  return x;
}

// Gives a tensor without its batch dimension a batch of one.
Tensor batched(Tensor x, int ndim) {
  if (x.ndim != ndim - 1) return x;
  for (int dim = x.ndim++; dim > 0; --dim)
    x.size[dim] = x.size[dim - 1], x.stride[dim] = x.stride[dim - 1];
  x.size[0] = 1, x.stride[0] = 0;
  return x;
}

Tensor batched(nb::handle view, int ndim) { return batched(tensor(view), ndim); }

// The order is that of kernels/cpu/attention.py.
Attention attention_call(nb::tuple inputs, nb::tuple settings, nb::handle out, nb::handle lse,
                         nb::handle statistics) {
  require(inputs.size() == 12 && settings.size() == 6, "attention takes 12 tensors and 6 settings");
  return {batched(inputs[0], 4),
          batched(inputs[1], 4),
          batched(inputs[2], 4),
          tensor(inputs[3]),
          tensor(inputs[4]),
          tensor(inputs[5]),
          tensor(inputs[6]),
          tensor(inputs[7]),
          tensor(inputs[8]),
          tensor(inputs[9]),
          tensor(inputs[10]),
          tensor(inputs[11]),
          nb::cast<i64>(settings[0]),
          nb::cast<i64>(settings[1]),
          nb::cast<i64>(settings[2]),
          nb::cast<i64>(settings[3]),
          nb::cast<float>(settings[4]),
          nb::cast<float>(settings[5]),
          batched(out, 4),
          batched(lse, 3),
          batched(statistics, 4)};
}

using Set = const InstructionSet&;
using View = nb::handle;

Context context(Set set, int threads) { return {threads < 1 ? 1 : threads, set.bf16_pairs}; }

// Calls of the kernels, kept to be run again on the same memory. Each checks its arguments anew.
struct Program {
  std::vector<std::function<void()>> steps;
};

thread_local Program* listening = nullptr;

template <class Step>
void run(const Step& step) {
  if (listening) return listening->steps.push_back(step);
  const nb::gil_scoped_release unlocked;
  step();
}

// Keeps the work that a method of an instruction set would do, in place of doing it.
void add_step(Program& program, nb::callable method, nb::tuple arguments) {
  struct Listen {
    explicit Listen(Program& program) { listening = &program; }
    ~Listen() { listening = nullptr; }
  } listen(program);
  method(*arguments);
}

void run_steps(const Program& program) {
  const nb::gil_scoped_release unlocked;
  for (const auto& step : program.steps) step();
}

// For a contiguous result.
void prepare(const Tensor& result) {
  i64 bytes = width(result.dtype);
  for (int dim = 0; dim < result.ndim; ++dim) bytes *= result.size[dim];
  advise_huge_pages(result.data, bytes);
}

void attention(Set set, int threads, nb::tuple inputs, nb::tuple settings, View out, View lse,
               View statistics) {
  const Attention call = attention_call(inputs, settings, out, lse, statistics);
  run([=] {
    check(call);
    prepare(call.out);
    set.kernels->attention(context(set, threads), call, Planner(call).plan());
  });
}

void attention_backward(Set set, int threads, nb::tuple inputs, nb::tuple settings, View out,
                        View statistics, View dout, View dlse, View dq, View dk, View dv,
                        View dsinks) {
  const Attention call = attention_call(inputs, settings, out, nb::none(), statistics);
  const AttentionGradients grad{batched(dout, 4), batched(dlse, 3), batched(dq, 4),
                                batched(dk, 4),   batched(dv, 4),   batched(dsinks, 3)};
  run([=] {
    check(call, grad);
    for (const Tensor* sums : {&grad.q, &grad.k, &grad.v}) prepare(*sums);
    set.kernels->attention_backward(context(set, threads), call, Planner(call).plan(), grad);
  });
}

void multiply(Set set, int threads, const Matmul& call) {
  run([=] {
    check(call);
    prepare(call.out);
    set.kernels->matmul(context(set, threads), call);
  });
}

void matmul(Set set, int threads, View a, View b, View out) {
  multiply(set, threads, {batched(a, 3), batched(b, 3), batched(out, 3), Tensor{}});
}

void linear(Set set, int threads, View x, View weight, View bias, View out) {
  Tensor b = batched(tensor(weight, 2), 3);
  std::swap(b.size[1], b.size[2]), std::swap(b.stride[1], b.stride[2]);
  multiply(set, threads, {batched(tensor(x, 2), 3), b, batched(tensor(out, 2), 3), tensor(bias)});
}

void row_sum(Set set, int threads, View x_view, View out_view) {
  const Tensor x = tensor(x_view), out = tensor(out_view);
  run([=] {
    require_rows(x, "x", {x.size[0], x.size[1]});
    require_float32(out, "out", {x.size[0]});
    set.kernels->row_sum(context(set, threads), x, out);
  });
}

void norm(Set set, int threads, float eps, bool center, float weight_offset, View x, View weight,
          View bias, View first_view, View second_view, View out_view) {
  const Norm call{tensor(x, 2), tensor(weight), tensor(bias), eps, weight_offset, center};
  const Tensor first = tensor(first_view, 2), second = tensor(second_view, 2);
  const Tensor out = tensor(out_view, 2);
  run([=] {
    check(call, first, second, out);
    set.kernels->norm(context(set, threads), call, first, second, out);
  });
}

void norm_backward(Set set, int threads, float eps, bool center, float weight_offset, View x,
                   View weight, View dout, View carried, View dx, View dweight, View dbias) {
  const Norm call{tensor(x, 2), tensor(weight), Tensor{}, eps, weight_offset, center};
  const NormGradients grad{tensor(dout, 2), tensor(carried, 2), tensor(dx, 2), tensor(dweight),
                           tensor(dbias)};
  run([=] {
    check(call, grad);
    set.kernels->norm_backward(context(set, threads), call, grad);
  });
}

void gated(Set set, int threads, int kind, View gate, View up, View out, View dgate, View dup) {
  const Gated call{tensor(gate, 2), tensor(up, 2), tensor(out, 2), tensor(dgate, 2),
                   tensor(dup, 2)};
  run([=] {
    check(call);
    prepare(call.dgate ? call.dgate : call.out);
    if (call.dup) prepare(call.dup);
    set.kernels->gated(context(set, threads), Activation(kind), call);
  });
}

void rotate(Set set, int threads, i64 span, bool transposed, View q, View k, View cos, View sin,
            View q_out, View k_out) {
  const Rotation call{tensor(q),   tensor(k),   tensor(q_out), tensor(k_out),
                      tensor(cos), tensor(sin), span,          transposed};
  run([=] {
    check(call);
    set.kernels->rotate(context(set, threads), call);
  });
}

void route(Set set, int threads, bool normalize, View chances, View weights, View chosen) {
  const Routing call{tensor(chances), tensor(weights), tensor(chosen), normalize};
  run([=] {
    check(call);
    set.kernels->route(context(set, threads), call);
  });
}

void route_backward(Set set, int threads, bool normalize, View chances, View grad, View chosen,
                    View out_view) {
  const Routing call{tensor(chances), tensor(grad), tensor(chosen), normalize};
  const Tensor out = tensor(out_view);
  run([=] {
    check(call, out);
    set.kernels->route_backward(context(set, threads), call, out);
  });
}

void sort_choices(Set set, View chosen_view, View places_view, View ends_view) {
  const Tensor chosen = tensor(chosen_view, 1), places = tensor(places_view, 1);
  const Tensor ends = tensor(ends_view);
  run([=] {
    check_sorting(chosen, places, ends);
    set.kernels->sort_choices(chosen, places, ends);
  });
}

void combine_choices(Set set, int threads, View tokens, View rows, View places, View weights) {
  const Choices call{tensor(tokens), tensor(rows), tensor(places), tensor(weights)};
  run([=] {
    check(call, Tensor{}, Tensor{});
    set.kernels->combine_choices(context(set, threads), call);
  });
}

void spread_choices(Set set, int threads, View tokens, View rows, View places, View weights,
                    View others_view, View dots_view) {
  const Choices call{tensor(tokens), tensor(rows), tensor(places), tensor(weights)};
  const Tensor others = tensor(others_view), dots = tensor(dots_view);
  run([=] {
    check(call, others, dots);
    prepare(call.rows);
    set.kernels->spread_choices(context(set, threads), call, others, dots);
  });
}

void activation(Set set, int threads, int kind, View x_view, View grad_view, View out_view) {
  const Tensor x = tensor(x_view, 1), grad = tensor(grad_view, 1), out = tensor(out_view, 1);
  run([=] {
    for (const Tensor* each : {&x, &out, grad ? &grad : &x}) {
      require_rows(*each, "an activation's tensor", {x.size[0]});
      require(each->dtype == x.dtype, "an activation's tensors must have one dtype");
    }
    set.kernels->activation(context(set, threads), Activation(kind), x, grad, out);
  });
}

void logprobs(Set set, int threads, View logits, View tokens, float temperature, View statistics,
              View out_view) {
  const Logprobs call{tensor(logits), tensor(tokens), tensor(statistics), temperature};
  const Tensor out = tensor(out_view);
  run([=] {
    check(call);
    require_float32(out, "out", {call.logits.size[0]});
    set.kernels->logprobs(context(set, threads), call, out);
  });
}

void logprobs_backward(Set set, int threads, View logits, View tokens, float temperature,
                       View statistics, View grad_view, View out_view) {
  const Logprobs call{tensor(logits), tensor(tokens), tensor(statistics), temperature};
  const Tensor grad = tensor(grad_view), out = tensor(out_view);
  run([=] {
    check(call);
    require_float32(grad, "the gradient", {call.logits.size[0]});
    require_rows(out, "out", {call.logits.size[0], call.logits.size[1]});
    require(out.dtype == call.logits.dtype, "out must have the dtype of logits");
    prepare(out);
    set.kernels->logprobs_backward(context(set, threads), call, grad, out);
  });
}

void elementwise(Set set, int kind, View a, View b, View places, View out) {
  const Elementwise call{Arithmetic(kind), tensor(a), tensor(b), tensor(out), tensor(places)};
  run([=] {
    check(call);
    set.kernels->elementwise(call);
  });
}

void add_products(Set set, int threads, View sums, View spoiled, View a, View b, View places,
                  View ends) {
  const ProductSums call{tensor(sums), tensor(spoiled), tensor(a),
                         tensor(b),    tensor(places),  tensor(ends)};
  run([=] {
    check(call);
    set.kernels->add_products(context(set, threads), call);
  });
}

void add_rows(Set set, int threads, View sums, View spoiled, View terms, View factors,
              View targets) {
  const RowSums call{tensor(sums), tensor(spoiled), tensor(terms), tensor(factors),
                     tensor(targets)};
  run([=] {
    check(call);
    set.kernels->add_rows(context(set, threads), call);
  });
}

// The orders of these tuples are those of kernels/cpu/recurrent.py.
Division division_of(nb::tuple views) {
  require(views.size() == 5, "a division takes 5 tensors");
  return {tensor(views[0]), tensor(views[1]), tensor(views[2]), tensor(views[3]), tensor(views[4])};
}

Scan scan_call(nb::tuple views, float scale, bool normalize, bool delta) {
  require(views.size() == 7, "a scan takes 7 tensors");
  return {tensor(views[0]), tensor(views[1]),
          tensor(views[2]), tensor(views[3]),
          tensor(views[4]), tensor(views[5]),
          tensor(views[6]), scale,
          normalize,        delta};
}

void scan(Set set, int threads, nb::tuple inputs, nb::tuple divided, float scale, bool normalize,
          bool delta, View out_view, View final_view) {
  const Scan call = scan_call(inputs, scale, normalize, delta);
  const Division division = division_of(divided);
  const Tensor out = tensor(out_view), final = tensor(final_view);
  run([=] {
    check(call, out, final);
    prepare(out);
    const DocumentList list(division, call.v, call.initial, final);
    set.kernels->scan(context(set, threads), call, list.documents(), out, final);
  });
}

void scan_backward(Set set, int threads, nb::tuple inputs, nb::tuple divided, float scale,
                   bool normalize, bool delta, nb::tuple views) {
  const Scan call = scan_call(inputs, scale, normalize, delta);
  const Division division = division_of(divided);
  require(views.size() == 8, "a scan has 8 gradients");
  const ScanGradients grad{tensor(views[0]), tensor(views[1]), tensor(views[2]), tensor(views[3]),
                           tensor(views[4]), tensor(views[5]), tensor(views[6]), tensor(views[7])};
  run([=] {
    check(call, grad);
    for (const Tensor* result : {&grad.q, &grad.k, &grad.v}) prepare(*result);
    const DocumentList list(division, call.v, call.initial, grad.final);
    set.kernels->scan_backward(context(set, threads), call, list.documents(), grad);
  });
}

Convolution convolution_call(nb::tuple views, i64 kept, bool silu) {
  require(views.size() == 4, "a convolution takes 4 tensors");
  return {tensor(views[0]), tensor(views[1]), tensor(views[2]), tensor(views[3]), kept, silu};
}

void convolution(Set set, int threads, nb::tuple inputs, nb::tuple divided, i64 kept, bool silu,
                 View out_view, View final_view) {
  const Convolution call = convolution_call(inputs, kept, silu);
  const Division division = division_of(divided);
  const Tensor out = tensor(out_view), final = tensor(final_view);
  run([=] {
    check(call, out, final);
    prepare(out);
    const DocumentList list(division, call.x, call.initial, final);
    set.kernels->convolution(context(set, threads), call, list.documents(), out, final);
  });
}

void convolution_backward(Set set, int threads, nb::tuple inputs, nb::tuple divided, i64 kept,
                          bool silu, nb::tuple views) {
  const Convolution call = convolution_call(inputs, kept, silu);
  const Division division = division_of(divided);
  require(views.size() == 6, "a convolution has 6 gradients");
  const ConvolutionGradients grad{tensor(views[0]), tensor(views[1]), tensor(views[2]),
                                  tensor(views[3]), tensor(views[4]), tensor(views[5])};
  run([=] {
    check(call, grad);
    prepare(grad.x);
    const DocumentList list(division, call.x, call.initial, grad.final);
    set.kernels->convolution_backward(context(set, threads), call, list.documents(), grad);
  });
}

double spin_fma(Set set, int threads, i64 rounds) {
  return set.kernels->spin_fma(context(set, threads), rounds);
}

float read_memory(Set set, int threads, View x_view) {
  const Tensor x = tensor(x_view);
  require_rows(x, "x", {x.size[0]});
  require_float32(x, "x", {x.size[0]});
  const KernelScope scope;
  return set.kernels->read_memory(context(set, threads), x);
}

// nanobind passes None only to arguments that ask for it, so ask for all.
template <class Result, class... Arguments>
void define(nb::class_<InstructionSet>& methods, const char* name,
            Result (*method)(Set, Arguments...)) {
  methods.def(name, method, (static_cast<void>(sizeof(Arguments)), nb::arg().none())...);
}

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // the instruction sets live as long as the process
  nb::class_<InstructionSet> methods(module, "InstructionSet");
  methods.def_ro("name", &InstructionSet::name);
  define(methods, "attention", attention);
  define(methods, "attention_backward", attention_backward);
  define(methods, "matmul", matmul);
  define(methods, "linear", linear);
  define(methods, "row_sum", row_sum);
  define(methods, "norm", norm);
  define(methods, "norm_backward", norm_backward);
  define(methods, "gated", gated);
  define(methods, "rotate", rotate);
  define(methods, "route", route);
  define(methods, "route_backward", route_backward);
  define(methods, "sort_choices", sort_choices);
  define(methods, "combine_choices", combine_choices);
  define(methods, "spread_choices", spread_choices);
  define(methods, "activation", activation);
  define(methods, "logprobs", logprobs);
  define(methods, "logprobs_backward", logprobs_backward);
  define(methods, "elementwise", elementwise);
  define(methods, "add_products", add_products);
  define(methods, "add_rows", add_rows);
  define(methods, "scan", scan);
  define(methods, "scan_backward", scan_backward);
  define(methods, "convolution", convolution);
  define(methods, "convolution_backward", convolution_backward);
  define(methods, "spin_fma", spin_fma);
  define(methods, "read_memory", read_memory);
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("add", add_step)
      .def("__call__", run_steps);
  module.def("prepare", [](View result) { prepare(tensor(result, 1)); });
  module.def("instruction_sets", [] {
    nb::list sets;
    for (const InstructionSet& set : instruction_sets()) sets.append(set);
    return sets;
  });
}
