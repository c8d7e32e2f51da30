// The short causal convolution. An output is the bias, then one chain over its window, oldest
// input first. Inputs before a document's start are zeros, and take part like any others.
#pragma once

#include "../operators/activations.h"
#include "rows.h"

namespace attnpin::ATTNPIN_ISA {

// A task's channels. Fewer would read too little of each token for the memory to keep up.
constexpr i64 kBand = 256;

// A band's last L + 1 rows, by their place in the document. Those of the state are -L to -1.
class Ring {
 public:
  Ring(const Convolution& call, Range band)
      : band_(band), kept_(call.kept), mask_(size_for(call.kept) - 1), rows_(mask_ + 1, kBand) {}

  ATTNPIN_INLINE float* operator[](i64 place) const { return rows_[place & mask_]; }

  void clear(i64 place) const { std::memset((*this)[place], 0, kBand * sizeof(float)); }

  void read(i64 place, const Tensor& x, i64 a, i64 b) const {
    read_row(x.dtype, x.at(a, b, band_.begin), band_.size(), (*this)[place], 0);
  }

  void write(i64 place, const Tensor& x, i64 a, i64 b) const {
    write_row(x.dtype, x.at(a, b, band_.begin), band_.size(), (*this)[place]);
  }

  // Zeros if `index` is -1.
  void read_state(const Tensor& states, i64 index) const {
    for (i64 l = 0; l < kept_; ++l)
      index < 0 ? clear(l - kept_) : read(l - kept_, states, index, l);
  }

  void read_token(const Tensor& x, const Document& document, i64 t) const {
    const i64 soon = document.tokens[min(t + 4, document.count - 1)];
    prefetch_row(x.dtype, x.at(document.batch, soon, band_.begin), band_.size());
    read(t, x, document.batch, document.tokens[t]);
  }

 private:
  static i64 size_for(i64 kept) {
    i64 size = 1;
    while (size <= kept) size *= 2;
    return size;
  }

  const Range band_;
  const i64 kept_, mask_;
  const Rows rows_;
};

// A band's weights, then its bias.
class Taps {
 public:
  Taps(const Convolution& call, Range band)
      : count(call.weight.size[0]), rows(count + 1, kBand), length_(band.size()) {
    for (i64 w = 0; w < count; ++w)
      read_row(DType::f32, call.weight.at(w, band.begin), length_, rows[w], kBand);
    read_row(DType::f32, call.bias ? call.bias.at(band.begin) : nullptr, call.bias ? length_ : 0,
             rows[count], kBand);
  }

  void apply(const Ring& inputs, i64 t, float* sums) const {
    const float* so_far = rows[count];
    for (i64 w = 0; w < count; ++w, so_far = sums) {
      const float *weight = rows[w], *x = inputs[t - count + 1 + w];
      for (i64 at = 0, end = length_; at < end; at += kLanes)
        store(sums + at, fma(load(weight + at), load(x + at), load(so_far + at)));
    }
  }

  const i64 count;
  const Rows rows;

 private:
  const i64 length_;
};

inline int convolution_threads(const Context& context, const Convolution& call,
                               const Documents& documents) {
  return threads_for(context, double(documents.tokens + documents.count) * double(call.x.size[2]) *
                                  double(call.weight.size[0]));
}

inline void convolution(const Context& context, const Convolution& call, const Documents& documents,
                        const Tensor& out, const Tensor& final) {
  const Range channels{0, call.x.size[2]};
  const i64 bands = ceil_div(channels.end, kBand);
  const int threads = convolution_threads(context, call, documents);
  parallel_for(threads, documents.count * bands, [&](i64 task) {
    const Document& document = documents.list[task / bands];
    const Range band = channels.piece(task % bands, kBand);
    const i64 length = band.size();
    const Taps taps(call, band);
    const Ring inputs(call, band);
    alignas(64) float sums[kBand];
    inputs.read_state(call.initial, document.initial);
    for (i64 t = 0; t < document.count; ++t) {
      inputs.read_token(call.x, document, t);
      taps.apply(inputs, t, sums);
      for (i64 at = 0; call.silu && at < length; at += kLanes)
        store(sums + at, activate<Activation::silu>(load(sums + at)).value);
      write_row(out.dtype, out.at(document.batch, document.tokens[t], band.begin), length, sums);
    }
    for (i64 l = 0; document.final >= 0 && l < call.kept; ++l)
      inputs.write(document.count - call.kept + l, final, document.final, l);
  });
}

// One band of every document, in order, so that the weights' gradients need no other sum.
class ConvolutionBackward {
 public:
  ConvolutionBackward(const Convolution& call, const ConvolutionGradients& grad, Range band)
      : call_(call), grad_(grad), band_(band) {
    std::memset(recent_[0], 0, (taps_.count + 1) * kBand * sizeof(float));
    std::memset(totals_[0], 0, (taps_.count + 1) * kBand * sizeof(float));
  }

  void run(const Documents& documents) {
    for (i64 d = 0; d < documents.count; ++d) take_document(documents.list[d]);
    settle();
    for (i64 w = 0; w < taps_.count; ++w)
      write_row(DType::f32, grad_.weight.at(w, band_.begin), band_.size(), totals_[w]);
    write_row(DType::f32, grad_.bias.at(band_.begin), band_.size(), totals_[taps_.count]);
  }

 private:
  // One chain over all tokens would lose accuracy in a long batch.
  static constexpr i64 kChainLength = 256;

  void take_document(const Document& document) {
    inputs_.read_state(call_.initial, document.initial);
    dinputs_.read_state(call_.initial, -1);
    for (i64 t = 0; t < document.count; ++t) {
      take_token(document, t);
      hand_over(document, t - call_.kept);
      if (++taken_ % kChainLength == 0) settle();
    }
    for (i64 l = 0; l < call_.kept; ++l) {
      const i64 place = document.count - call_.kept + l;
      if (document.final >= 0) {
        read_row(grad_.final.dtype, grad_.final.at(document.final, l, band_.begin), band_.size(),
                 dout_, 0);
        add(dinputs_[place], dout_);
      }
      hand_over(document, place);
    }
  }

  void take_token(const Document& document, i64 t) {
    const i64 length = band_.size(), soon = document.tokens[min(t + 4, document.count - 1)];
    const Tensor& given = grad_.out;
    inputs_.read_token(call_.x, document, t);
    dinputs_.clear(t);
    prefetch_row(given.dtype, given.at(document.batch, soon, band_.begin), length);
    read_row(given.dtype, given.at(document.batch, document.tokens[t], band_.begin), length, dout_,
             0);
    if (call_.silu) {
      taps_.apply(inputs_, t, sums_);
      for (i64 at = 0; at < length; at += kLanes)
        store(dout_ + at, load(dout_ + at) * activate<Activation::silu>(load(sums_ + at)).slope);
    }
    add(recent_[taps_.count], dout_);
    for (i64 w = 0; w < taps_.count; ++w) {
      const float *weight = taps_.rows[w], *x = inputs_[t - taps_.count + 1 + w];
      float *dweight = recent_[w], *dx = dinputs_[t - taps_.count + 1 + w];
      for (i64 at = 0; at < length; at += kLanes) {
        const Vec dout = load(dout_ + at);
        store(dweight + at, fma(dout, load(x + at), load(dweight + at)));
        store(dx + at, fma(dout, load(weight + at), load(dx + at)));
      }
    }
  }

  void hand_over(const Document& document, i64 place) const {
    if (place >= 0)
      dinputs_.write(place, grad_.x, document.batch, document.tokens[place]);
    else if (document.initial >= 0)
      dinputs_.write(place, grad_.initial, document.initial, place + call_.kept);
  }

  void settle() {
    for (i64 w = 0; w <= taps_.count; ++w) add(totals_[w], recent_[w]);
    std::memset(recent_[0], 0, (taps_.count + 1) * kBand * sizeof(float));
  }

  void add(float* to, const float* x) const {
    for (i64 at = 0, end = band_.size(); at < end; at += kLanes)
      store(to + at, load(to + at) + load(x + at));
  }

  const Convolution& call_;
  const ConvolutionGradients& grad_;
  const Range band_;
  const Taps taps_{call_, band_};
  const Ring inputs_{call_, band_}, dinputs_{call_, band_};
  const Rows recent_{taps_.count + 1, kBand}, totals_{taps_.count + 1, kBand};  // laid out as taps_
  alignas(64) float dout_[kBand], sums_[kBand];
  i64 taken_ = 0;
};

inline void convolution_backward(const Context& context, const Convolution& call,
                                 const Documents& documents, const ConvolutionGradients& grad) {
  const Range channels{0, call.x.size[2]};
  const int threads = convolution_threads(context, call, documents);
  const i64 width = min(kBand, round_up(ceil_div(channels.end, threads), 32));
  parallel_for(threads, ceil_div(channels.end, width), [&](i64 task) {
    ConvolutionBackward(call, grad, channels.piece(task, width)).run(documents);
  });
}

}  // namespace attnpin::ATTNPIN_ISA
