// Matrix products for linear layers. Weights change at every step, so no packed copy is kept.
//
// An output is summed in chunks of kChunk terms: one chain each, added in order, then the bias.
// Every path below forms exactly those sums, whatever the sizes, strides and threads.
#pragma once

#include "../simd/multiply.h"
#include "../simd/stream.h"

namespace attnpin::ATTNPIN_ISA {

// Short enough to keep a long sum's error small, and a multiple of every vector's length.
constexpr i64 kChunk = 256;

// A matrix as `count` vectors of `depth` terms: the rows of a, or the columns of b.
struct Factor {
  DType dtype;
  const char* data;
  i64 count, depth, count_stride, depth_stride;

  bool depth_contiguous() const { return depth_stride == width(dtype); }

  Lines lines(Range some, Range terms) const {
    const char* first = data + some.begin * count_stride + terms.begin * depth_stride;
    if (depth_contiguous()) return {dtype, some.size(), terms.size(), first, count_stride};
    return {dtype, terms.size(), some.size(), first, depth_stride};
  }

  Words words(bool pairs) const {
    if (!pairs) return Words::single;
    return depth_contiguous() ? Words::pairs_along_lines : Words::pairs_across_lines;
  }

  // [vector][term]
  Packed pack_by_vector(Range some, Range terms, bool pairs, float* to, i64 pitch) const {
    return (depth_contiguous() ? pack : pack_transposed)(lines(some, terms), words(pairs), to,
                                                         pitch);
  }

  // [term][vector]
  Packed pack_by_term(Range some, Range terms, bool pairs, float* to, i64 pitch) const {
    return (depth_contiguous() ? pack_transposed : pack)(lines(some, terms), words(pairs), to,
                                                         pitch);
  }
};

// Where a product's sums go. A local one stays in registers, which the call's own fields can't.
struct Output {
  DType dtype, bias_dtype;
  char* data;
  i64 stride;
  const char* bias;

  Output(const Matmul& call, i64 batch)
      : dtype(call.out.dtype),
        bias_dtype(call.bias.dtype),
        data(call.out.at(batch)),
        stride(call.out.stride[1]),
        bias(call.bias ? call.bias.data : nullptr) {}

  // Adds the bias, or else +0, which turns a sum of -0 into the +0 that padded paths give.
  ATTNPIN_INLINE void finish(i64 row, i64 column, Vec sums, i64 count) const {
    sums += 0.0f;
    if (bias) sums += read(bias_dtype, bias, column, count);
    write(dtype, data + row * stride, column, sums, count);
  }
};

// One product of a batch.
struct Product {
  const Matmul& call;
  i64 batch;
  Factor a{call.a.dtype,   call.a.at(batch), call.a.size[1],
           call.a.size[2], call.a.stride[1], call.a.stride[2]};
  Factor b{call.b.dtype,   call.b.at(batch), call.b.size[2],
           call.b.size[1], call.b.stride[2], call.b.stride[1]};

  void finish(Range rows, Range columns, const float* sums, i64 pitch) const {
    const Output out(call, batch);
    for (i64 r = 0; r < rows.size(); ++r)
      for (i64 at = 0; at < columns.size(); at += kLanes)
        out.finish(rows.begin + r, columns.begin + at, load(sums + r * pitch + at),
                   columns.size() - at);
  }

  // The same for sums stored [column][row], padded to whole vectors both ways.
  void finish_transposed(Range rows, Range columns, const float* sums, i64 pitch) const {
    const Output out(call, batch);
    for (i64 r = 0; r < rows.size(); r += kLanes)
      for (i64 at = 0; at < columns.size(); at += kLanes) {
        Vec block[kLanes];
        ATTNPIN_UNROLL for (int i = 0; i < kLanes; ++i) block[i] =
            load(sums + (at + i) * pitch + r);
        transpose(block);
        for (i64 i = 0; i < min(kLanes, rows.size() - r); ++i)
          out.finish(rows.begin + r + i, columns.begin + at, block[i], columns.size() - at);
      }
  }
};

// A few rows times some columns of b, which is streamed from where it lies.
inline void multiply_few_rows(const Product& product, Range columns, bool pairs) {
  const Factor &a = product.a, &b = product.b;
  const Range rows{0, a.count}, terms{0, a.depth};
  const auto pack_rows = [&](bool paired, float* to, i64 pitch) {
    return a.pack_by_vector(rows, terms, paired, to, pitch);
  };
  const Lines all = b.lines(columns, terms);

  if (b.depth_contiguous()) {
    const Scratch x_words(FewRows::scratch_size(a.count, a.depth));
    const FewRows few = FewRows::of(a.count, a.depth, pairs, x_words.data(), pack_rows);
    // Each lane works through a run of neighbouring lines. Memory serves such long streams nearly
    // twice as fast as lines that lie side by side. Runs that would share cache sets grow by one.
    i64 run = ceil_div(all.count, kDotLines);
    if (run % 2 == 0 && run > 8 && run * all.stride % 2048 == 0) ++run;
    const i64 pitch = run * kDotLines;
    const Scratch sums(a.count * pitch);
    for (i64 i = 0; i < run; ++i) {
      const Lines some{all.dtype, ceil_div(all.count - i, run), all.length, all[i],
                       run * all.stride};
      float dots[kFewRows * kDotLines];
      dot_lines(few, some, kChunk, dots, kDotLines, Onward{});
      for (i64 r = 0; r < a.count; ++r)
        for (i64 lane = 0; lane < some.count; ++lane)
          sums.data()[r * pitch + lane * run + i] = dots[r * kDotLines + lane];
    }
    product.finish(rows, columns, sums.data(), pitch);
    return;
  }
  constexpr i64 kStrip = 8;
  const i64 x_pitch = round_up(a.depth, kLanes) + 16;
  const Scratch x_words(round_up(a.count, kLanes) * x_pitch);
  const Packed x = pack_rows(false, x_words.data(), x_pitch);
  const i64 pitch = round_up(columns.size(), 32) + 16, size = a.count * pitch;
  const Scratch totals(size), sums(size);
  for (i64 at = 0; at < a.depth; at += kStrip) {
    const Range strip = terms.piece(at / kStrip, kStrip),
                next = terms.piece(at / kStrip + 1, kStrip);
    float* chains = at < kChunk ? totals.data() : sums.data();
    if (at % kChunk == 0) std::memset(chains, 0, size * sizeof(float));
    weigh_lines(x.from(0, at), a.count, all.only(strip), chains, pitch,
                all.only(next.empty() ? Range{} : next));
    if (at >= kChunk && (strip.end % kChunk == 0 || strip.end == a.depth))
      for (i64 i = 0; i < size; i += kLanes)
        store(totals.data() + i, load(totals.data() + i) + load(chains + i));
  }
  product.finish(rows, columns, totals.data(), pitch);
}

// Sums [vectors of `broadcast`][vectors of `laned`]. A slab of `laned` is packed into panels that
// stay in the second-level cache, and strips of `broadcast` pass over them.
class BlockProduct {
 public:
  // Many processors that stop at AVX2 have a second-level cache of 512 KiB or less.
  static constexpr bool kSmallCache = kLanes == 8;
  static constexpr i64 kPanelBytes = (kSmallCache ? 128 : 384) << 10;
  static constexpr i64 kMostLanes = 256, kBestLanes = kSmallCache ? 96 : kMostLanes;
  static constexpr i64 kMostRows = 384;
  // Rows at a time, if they lie term by term and if they don't. AVX2's narrow panels would spend
  // more time coming from the second-level cache than in use, if one tile of rows passed over each.
  static constexpr i64 kStrip = kSmallCache ? 24 : 48, kRowStrip = kSmallCache ? kStrip : kTileRows;

  BlockProduct(const Factor& broadcast, Range rows, const Factor& laned, Range lanes, bool pairs)
      : broadcast_(broadcast), laned_(laned), rows_(rows), lanes_(lanes), pairs_(pairs) {
    const Range terms{0, laned.depth};
    for (i64 slab = 0; slab * slab_depth_ < terms.end; ++slab)
      add_slab(terms.piece(slab, slab_depth_));
  }

  const float* sums() const { return sums_.data(); }
  i64 pitch() const { return pitch_; }

 private:
  void add_slab(Range terms) {
    Packed panels[kMostLanes / kTileWidth];
    for (i64 p = 0; p < panels_; ++p)
      panels[p] =
          laned_.pack_by_term(lanes_.piece(p, kTileWidth), terms, pairs_,
                              panel_words_.data() + p * slab_words_ * panel_pitch_, panel_pitch_);
    // Float32 rows are read where they lie. Transposing needs a multiple of the lane count.
    const bool by_rows = broadcast_.depth_contiguous();
    const bool in_place = by_rows && broadcast_.dtype == DType::f32;
    const i64 strip_rows = by_rows ? kRowStrip : kStrip;
    for (i64 s = 0; s * strip_rows < rows_.size(); ++s) {
      const Range rows = rows_.piece(s, strip_rows),
                  next = rows_.piece(s + (strip_rows == kTileRows ? 2 : 1), strip_rows);
      const Lines lines = broadcast_.lines(rows, terms);
      const Packed strip =
          in_place   ? Packed{reinterpret_cast<const float*>(lines.base), lines.stride / 4}
          : by_term_ ? broadcast_.pack_by_term(rows, terms, false, strip_words_.data(), kStrip)
                     : broadcast_.pack_by_vector(rows, terms, pairs_, strip_words_.data(),
                                                 slab_words_ + 16);
      add_strip(strip, rows, panels, terms,
                next.empty() ? lines.only({}) : broadcast_.lines(next, terms));
    }
  }

  void add_strip(Packed strip, Range rows, const Packed* panels, Range terms, const Lines& next) {
    const i64 chunks = ceil_div(terms.size(), kChunk),
              share = ceil_div(next.count, chunks * panels_);
    const bool one_run =
        next.stride == next.length * width(next.dtype) && broadcast_.depth_contiguous();
    const i64 tiles = ceil_div(rows.size(), kTileRows);
    const i64 steps = word_count(terms.size(), pairs_) * panels_ * tiles;
    Fetch fetch = one_run ? Fetch{next.base, ceil_div(next.count * next.stride, steps)} : Fetch{};
    float* sums = sums_.data() + (rows.begin - rows_.begin) * pitch_;
    for (i64 c = 0; c < chunks; ++c) {
      const Range chunk = terms.piece(c, kChunk);
      const i64 word = word_count(c * kChunk, pairs_), depth = word_count(chunk.size(), pairs_);
      for (i64 p = 0; p < panels_; ++p) {
        if (!one_run) next.prefetch_lines(Range{0, next.count}.piece(c * panels_ + p, share));
        const Shape shape{rows.size(), lanes_.piece(p, kTileWidth).size(), depth};
        const Into into = chunk.begin == 0 ? Into::overwrite : Into::add_sum;
        float* to = sums + p * kTileWidth;
        if (by_term_)
          multiply_transposed(to, pitch_, strip.from(word), panels[p].from(word), shape, into,
                              fetch);
        else
          multiply(to, pitch_, strip.from(0, word), panels[p].from(word), shape, into, fetch);
        if (one_run) fetch.from += fetch.step * depth * tiles;
      }
    }
  }

  // As many whole chunks as keep the panels within kPanelBytes.
  i64 deepest_slab() const {
    const i64 chunk_bytes = 4 * word_count(kChunk, pairs_) * panels_ * panel_pitch_;
    const i64 chunks = ceil_div(laned_.depth, kChunk),
              most = clamp(kPanelBytes / chunk_bytes, 1, 32);
    return ceil_div(chunks, ceil_div(chunks, most)) * kChunk;
  }

  const Factor &broadcast_, &laned_;
  const Range rows_, lanes_;
  const bool pairs_;
  // Strips that lie term by term are copied as they are, which costs less than transposing them.
  const bool by_term_ = !broadcast_.depth_contiguous() && !pairs_;
  const i64 panels_ = ceil_div(lanes_.size(), kTileWidth);
  const i64 panel_pitch_ = min(kTileWidth, round_up(lanes_.size(), kLanes));
  const i64 pitch_ = panels_ * panel_pitch_ + (panels_ > 1 ? 16 : 0);
  const i64 slab_depth_ = deepest_slab(), slab_words_ = word_count(slab_depth_, pairs_);
  const Scratch sums_{round_up(rows_.size(), kLanes) * pitch_};
  const Scratch panel_words_{panels_ * slab_words_ * panel_pitch_};
  const Scratch strip_words_{kStrip * (slab_words_ + 16)};
};

// The length of near-equal pieces of `total`: at most `most`, a multiple of `step`, and in a
// number that is a multiple of `group` if they are large enough.
inline i64 piece_length(i64 total, i64 most, i64 step, i64 group) {
  return round_up(ceil_div(total, round_up(ceil_div(total, most), group)), step);
}

inline void matmul(const Context& context, const Matmul& call) {
  const i64 batch = call.a.size[0], m = call.a.size[1], k = call.a.size[2], n = call.b.size[2];
  if (batch == 0 || m == 0 || n == 0) return;
  const double work = double(batch) * double(max(m, 4)) * double(k) * double(n);
  const int threads = work < (1 << 17) ? 1 : context.threads;
  const i64 wanted = batch >= 4 * threads ? 1 : threads;
  const bool pairs = context.bf16_pairs && call.a.dtype == DType::bf16;

  // Blocks read such float32 weights where they lie, which pays once rows more than fill a vector.
  const bool by_columns = Product{call, 0}.b.depth_contiguous();
  if (m <= (by_columns && call.b.dtype == DType::f32 && kLanes < 8 ? 4 : kFewRows)) {
    const i64 length =
        piece_length(n, by_columns ? 4096 : 2048, by_columns ? kDotLines : 64, wanted);
    const i64 pieces = ceil_div(n, length);
    return parallel_for(threads, batch * pieces, [&](i64 task) {
      multiply_few_rows(Product{call, task / pieces}, Range{0, n}.piece(task % pieces, length),
                        pairs);
    });
  }

  // Lanes run across the output's columns, unless they would be mostly empty there, or packing b
  // would cost too much beside so few rows.
  const bool swap = (n < 32 && m > n) || (m <= 256 && by_columns);
  const i64 rows = swap ? n : m, lanes = swap ? m : n;
  // Strips that lie term by term are slow to fetch, and are fetched again for each piece of lanes.
  const bool cheap_strips = swap ? by_columns : Product{call, 0}.a.depth_contiguous();
  const i64 most_lanes = cheap_strips ? BlockProduct::kBestLanes : BlockProduct::kMostLanes;
  const i64 most_rows = BlockProduct::kMostRows * (min(lanes, most_lanes) <= 128 ? 2 : 1);
  const i64 lane_length = piece_length(lanes, most_lanes, kTileWidth,
                                       rows < 2 * BlockProduct::kStrip * wanted ? wanted : 1);
  const i64 lane_pieces = ceil_div(lanes, lane_length);
  const bool enough = lane_pieces % wanted == 0 && lanes % lane_length == 0;
  const i64 row_length =
      piece_length(rows, most_rows, kTileRows, enough || lane_pieces >= 8 * wanted ? 1 : wanted);
  const i64 row_pieces = ceil_div(rows, row_length);
  parallel_for(threads, batch * lane_pieces * row_pieces, [&](i64 task) {
    const Product product{call, task / (lane_pieces * row_pieces)};
    const Range some_rows = Range{0, rows}.piece(task % row_pieces, row_length);
    const Range some_lanes = Range{0, lanes}.piece(task / row_pieces % lane_pieces, lane_length);
    const BlockProduct block(swap ? product.b : product.a, some_rows, swap ? product.a : product.b,
                             some_lanes, pairs);
    if (swap)
      product.finish_transposed(some_lanes, some_rows, block.sums(), block.pitch());
    else
      product.finish(some_rows, some_lanes, block.sums(), block.pitch());
  });
}

}  // namespace attnpin::ATTNPIN_ISA
