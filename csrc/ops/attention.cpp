// One attention routine for prefill, decode and towers.
//
// Keys are cut into segments at fixed positions. A row's softmax over a segment depends on nothing else, and
// segments are merged in order. So the bits are the same whether one thread takes many rows through all
// segments (prefill) or many threads share the segments of one row (decode).
#include <cmath>
#include <numeric>

#include "formats/integer_pages.h"
#include "ops/row_math.h"

namespace whimbrel {
namespace {

constexpr int64_t kSegment = 256, kSegmentPages = kSegment / kLanes;
constexpr int64_t kBundleRows = 16 * kTileRows;  // rows that use a segment while it is in the cache
constexpr int kPagesAhead = 4;
constexpr float kMinusInfinity = -INFINITY;

// Tokens of one sequence, whose query heads read the same keys. A row is one head of one token.
struct Bundle {
  int64_t first_token, num_tokens;
  int64_t first_key, end_key;
  int64_t first_segment() const { return first_key / kSegment; }
  int64_t num_segments() const { return ceil_div(end_key, kSegment) - first_segment(); }
};

// A softmax under way is a row of floats: the weighted sum of values, then the largest score and the total weight.
struct Softmax {
  float* sums;
  int64_t size;
  float& largest() const { return sums[size]; }
  float& total() const { return sums[size + 1]; }
  float& share_unit() const { return sums[size + 2]; }  // with integer pages: what 1 stands for in a rounded share

  void clear() const { std::fill_n(sums, size, 0.f), largest() = kMinusInfinity, total() = 0; }
  INLINE void merge(const Softmax& next) const {
    if (next.total() == 0) return;
    const float top = std::max(largest(), next.largest());
    const Vec old_share = exp2(splat(largest() - top)), new_share = exp2(splat(next.largest() - top));
    for (int64_t i = 0; i < size; i += kLanes)
      store(sums + i, fma(load(next.sums + i), new_share, load(sums + i) * old_share));
    largest() = top, total() = total() * first_lane(old_share) + next.total() * first_lane(new_share);
  }
};

// Lays the first `dim` elements of a page of keys out as a page of values.
template <class Format> void keys_as_values(const uint8_t* __restrict keys, int64_t dim, uint8_t* __restrict values) {
  // A cell is one element of one token, or with pairs two elements of two tokens.
  using Cell = std::conditional_t<Format::kDepth == 1, uint32_t, uint64_t>;
  constexpr int64_t kSteps = kLanes / Format::kDepth;
  const int64_t num_cells = dim / Format::kDepth;
  for (int64_t i = 0; i < num_cells; ++i) {
    UNROLLED(int64_t step = 0; step < kSteps; ++step) {
      Cell cell;
      std::memcpy(&cell, keys + (i * kSteps + step) * sizeof cell, sizeof cell);
      if constexpr (Format::kDepth == 2) {  // the two halves in the middle change places
        const Cell difference = (cell ^ cell >> 16) & 0xFFFF0000;
        cell ^= difference | difference << 16;
      }
      std::memcpy(values + (step * num_cells + i) * sizeof cell, &cell, sizeof cell);
    }
  }
}

template <class Format> class Attention {
 public:
  Attention(const Tensor& queries, const Pages& pages, const Tensor& table, const Tensor& key_ranges, float scale,
            const Tensor& sinks, float soft_cap)
      : queries_(queries),
        pages_(pages),
        table_(table),
        key_ranges_(key_ranges),
        sinks_(sinks),
        scale_(scale * kLog2E),
        soft_cap_(soft_cap * kLog2E),
        dim_(pages.padded_dim()),
        value_dim_(pages.latent_dim ? round_up(pages.latent_dim, kLanes) : dim_),
        group_(queries.width / (pages.num_heads * pages.head_dim)),
        softmax_floats_(value_dim_ + kLanes),
        query_bytes_(dim_ * Format::kInputBytes + (kHasScales ? 64 : 0)),
        out_(Tensor::empty(queries.rows, pages.num_heads * group_ * pages.value_dim())) {}

  Tensor run(ThreadPool& pool) {
    const std::vector<Bundle> bundles = make_bundles();
    const int64_t num_tasks = std::ssize(bundles) * pages_.num_heads, max_rows = std::max(kBundleRows, group_);
    const Tensor buffers = scratch(pool.size(), max_rows * (query_bytes_ / 4 + 2 * softmax_floats_));
    if (pages_.latent_dim) latent_values_ = scratch(pool.size(), kSegment * value_dim_);
    const auto queries_of = [&](int thread) {
      return reinterpret_cast<uint8_t*>(buffers[thread] + 2 * max_rows * softmax_floats_);
    };
    if (num_tasks >= 4 * pool.size() || pool.size() == 1 || queries_.rows * group_ > kBundleRows) {
      pool.for_each(num_tasks, [&](int64_t task, int thread) {
        const Bundle& bundle = bundles[task % bundles.size()];
        const int64_t head = task / bundles.size(), num_rows = bundle.num_tokens * group_;
        float *wholes = buffers[thread], *parts = wholes + num_rows * softmax_floats_;
        prepare_queries(bundle, head, queries_of(thread));
        for (int64_t row = 0; row < num_rows; ++row) softmax(wholes, row).clear();
        for (int64_t segment = 0; segment < bundle.num_segments(); ++segment) {
          attend(bundle, head, bundle.first_segment() + segment, queries_of(thread), parts, thread);
          for (int64_t row = 0; row < num_rows; ++row) softmax(wholes, row).merge(softmax(parts, row));
        }
        for (int64_t row = 0; row < num_rows; ++row) finish(bundle, head, row, softmax(wholes, row));
      });
      return out_;
    }
    for (const Bundle& bundle : bundles) {  // too few to go round, so their segments are dealt out
      const int64_t num_rows = bundle.num_tokens * group_, num_segments = bundle.num_segments();
      const Tensor parts = Tensor::empty(pages_.num_heads * num_segments, num_rows * softmax_floats_);
      pool.for_each(parts.rows, [&](int64_t task, int thread) {
        prepare_queries(bundle, task / num_segments, queries_of(thread));
        attend(bundle, task / num_segments, bundle.first_segment() + task % num_segments, queries_of(thread),
               parts[task], thread);
      });
      pool.for_each_row(pages_.num_heads * num_rows, num_segments * dim_ / 4, [&](int64_t task, int thread) {
        const int64_t head = task / num_rows, row = task % num_rows;
        const Softmax whole = softmax(buffers[thread], 0);
        whole.clear();
        for (int64_t segment = 0; segment < num_segments; ++segment)
          whole.merge(softmax(parts[head * num_segments + segment], row));
        finish(bundle, head, row, whole);
      });
    }
    return out_;
  }

 private:
  static constexpr bool kHasScales = kIsInteger<Format>;  // then a prepared query ends with its own

  // A segment's pages in the order they are read: keys, values, and the first keys of the next segment.
  struct Route {
    const uint8_t* pages[2 * kSegmentPages + 2 * kPagesAhead];
    int64_t first_page, num_pages;
  };
  using Scores = float[kTileRows][kSegment];
  using Shares = uint8_t[kTileRows][kSegment * Format::kInputBytes];

  static INLINE typename Format::Sum zero() {
    if constexpr (kHasScales)
      return splat_words(0);
    else
      return splat(0);
  }
  Softmax softmax(float* rows, int64_t row) const { return {rows + row * softmax_floats_, value_dim_}; }
  const int32_t* view(const Bundle& bundle, int64_t row) const {
    return key_ranges_.integers(bundle.first_token + int32_t(row) / int32_t(group_));
  }
  int64_t query_head(int64_t head, int64_t row) const { return head * group_ + int32_t(row) % int32_t(group_); }

  std::vector<Bundle> make_bundles() const {
    std::vector<Bundle> bundles;
    for (int64_t token = 0; token < key_ranges_.rows; ++token) {
      const int32_t* view = key_ranges_.integers(token);
      Bundle* last = token ? &bundles.back() : nullptr;
      // Ranges must touch: between them could lie blocks that the sequence does not hold.
      if (last && view[0] == key_ranges_.integers(token - 1)[0] && (last->num_tokens + 1) * group_ <= kBundleRows &&
          view[1] <= last->end_key && last->first_key <= view[2]) {
        *last = {last->first_token, last->num_tokens + 1, std::min<int64_t>(last->first_key, view[1]),
                 std::max<int64_t>(last->end_key, view[2])};
      } else {
        bundles.push_back({token, 1, view[1], view[2]});
      }
    }
    return bundles;
  }

  void prepare_queries(const Bundle& bundle, int64_t head, uint8_t* prepared) const {
    for (int64_t token = bundle.first_token; token < bundle.first_token + bundle.num_tokens; ++token) {
      prefetch(queries_[token] + query_head(head, 0) * pages_.head_dim, group_ * pages_.head_dim);
      prefetch(out_[token] + query_head(head, 0) * pages_.value_dim(), group_ * pages_.value_dim());
    }
    for (int64_t row = 0; row < bundle.num_tokens * group_; ++row, prepared += query_bytes_) {
      const float* query = queries_[bundle.first_token + row / group_] + query_head(head, row) * pages_.head_dim;
      if constexpr (kHasScales) {
        const float scale = Format::round_query(query, pages_.head_dim, dim_, prepared) * scale_;
        std::memcpy(prepared + 2 * dim_, &scale, 4);
      } else {
        for (int64_t i = 0; i < dim_; i += kLanes)
          Format::store_inputs(prepared + i * Format::kInputBytes,
                               load(query + i, pages_.head_dim - i) * splat(scale_));
      }
    }
  }

  void finish(const Bundle& bundle, int64_t head, int64_t row, const Softmax& whole) const {
    const int64_t size = pages_.value_dim();
    float* out = out_[bundle.first_token + row / group_] + query_head(head, row) * size;
    float total = whole.total();
    // A sink far above the scores makes the total infinite, and so the output zero, as it should be.
    if (sinks_ && total != 0) total += std::exp2(sinks_[0][query_head(head, row)] * kLog2E - whole.largest());
    const Vec inverse = splat(total == 0 ? 0 : 1 / total);
    for (int64_t i = 0; i < size; i += kLanes) store(out + i, load(whole.sums + i) * inverse, size - i);
  }

  Route route_through(const Bundle& bundle, int64_t head, int64_t segment, int thread) const {
    Route route;
    const int64_t end_page = ceil_div(bundle.end_key, kLanes), page_bytes = pages_.page_bytes();
    const int32_t pages_per_block = int32_t(pages_.block_size / kLanes), offset = view(bundle, 0)[0];
    route.first_page = std::max(segment * kSegmentPages, bundle.first_key / kLanes);
    route.num_pages = std::min((segment + 1) * kSegmentPages, end_page) - route.first_page;
    for (int64_t i = 0; i < route.num_pages + 2 * kPagesAhead; ++i) {
      const int32_t page = int32_t(std::min(route.first_page + i, end_page - 1));
      const uint8_t* keys =
          pages_.keys(*table_.integers(offset + page / pages_per_block), head, page % pages_per_block);
      if (i < route.num_pages) route.pages[i] = keys, keys += page_bytes;
      route.pages[route.num_pages + i] = keys;
    }
    if (!kHasScales &&
        pages_.latent_dim) {  // the cache holds no values, so the segment's are made once for all the bundle's rows
      for (int64_t i = 0; i < route.num_pages; ++i) {
        uint8_t* values = reinterpret_cast<uint8_t*>(latent_values_[thread] + i * kLanes * value_dim_ / Format::kDepth);
        keys_as_values<Format>(route.pages[i], value_dim_, values);
        route.pages[route.num_pages + i] = values;
      }
    }
    return route;
  }

  // The softmax of each of the bundle's rows over one segment.
  void attend(const Bundle& bundle, int64_t head, int64_t segment, const uint8_t* queries, float* parts,
              int thread) const {
    const int64_t num_rows = bundle.num_tokens * group_;
    for (int64_t row = 0; row < num_rows; ++row) softmax(parts, row).total() = 0;
    if (bundle.first_key == bundle.end_key) return;
    const Route route = route_through(bundle, head, segment, thread);
    const int64_t origin = route.first_page * kLanes, num_passes = ceil_div(num_rows, kTileRows);
    for (int64_t pass = 0, row = 0; pass < num_passes; ++pass) {
      const int64_t count = ceil_div(num_rows - row, num_passes - pass);
      int64_t firsts[kTileRows], ends[kTileRows];  // counted from the origin
      for (int64_t r = 0; r < count; ++r) {
        const int32_t* seen = view(bundle, row + r);
        firsts[r] = std::clamp<int64_t>(seen[1] - origin, 0, route.num_pages * kLanes);
        ends[r] = std::clamp<int64_t>(seen[2] - origin, 0, route.num_pages * kLanes);
      }
      with_constant<kTileRows>(count, [&](auto rows) INLINE_LAMBDA {
        const uint8_t* prepared = queries + row * query_bytes_;
        if (pass == 0)
          attend_tile<rows, true>(route, prepared, firsts, ends, parts + row * softmax_floats_);
        else
          attend_tile<rows, false>(route, prepared, firsts, ends, parts + row * softmax_floats_);
      });
      row += count;
    }
  }

  template <int kRows, bool kReadsAhead>
  INLINE void attend_tile(const Route& route, const uint8_t* queries, const int64_t* firsts, const int64_t* ends,
                          float* parts) const {
    const int64_t first = *std::min_element(firsts, firsts + kRows), end = *std::max_element(ends, ends + kRows);
    if (first >= end) return;
    constexpr int kStrips = strips_beside<Format>(kRows);
    const int64_t first_page = first / kLanes, end_page = ceil_div(end, kLanes);
    alignas(64) Scores scores;
    alignas(64) Shares shares;
    int64_t page = first_page;
    for (; page + kStrips <= end_page; page += kStrips)
      score_pages<kRows, kStrips, kReadsAhead>(route.pages + page, queries, scores, page * kLanes);
    for (; page < end_page; ++page) score_pages<kRows, 1, true>(route.pages + page, queries, scores, page * kLanes);
    if (soft_cap_ != 0) cap_scores(scores, kRows, first_page * kLanes, end_page * kLanes);
    for (int r = 0; r < kRows; ++r) {
      std::fill(scores[r] + first_page * kLanes, scores[r] + firsts[r], kMinusInfinity);
      std::fill(scores[r] + ends[r], scores[r] + end_page * kLanes, kMinusInfinity);
    }
    exponentiate<kRows>(scores, first_page * kLanes, end_page * kLanes, shares, parts);
    const uint8_t* const* values = route.pages + route.num_pages;
    if constexpr (kHasScales) round_shares(scores, kRows, route.pages, first_page, end_page, shares, parts);
    int64_t i = 0;
    for (; i + kStrips * kLanes <= value_dim_; i += kStrips * kLanes)
      weigh_values<kRows, kStrips, kReadsAhead>(values, shares, first, end, i, parts);
    for (; i < value_dim_; i += kLanes) weigh_values<kRows, 1, true>(values, shares, first, end, i, parts);
  }

  template <int kRows, int kStrips, bool kReadsAhead>
  NOINLINE void score_pages(const uint8_t* const* pages, const uint8_t* queries, Scores& scores, int64_t first) const {
    typename Format::Sum sums[kRows][kStrips];
    const uint8_t *keys[kStrips], *ahead[kStrips];
    UNROLLED(int s = 0; s < kStrips; ++s) keys[s] = pages[s], ahead[s] = pages[s + kPagesAhead];
    UNROLLED(int r = 0; r < kRows; ++r)
      UNROLLED(int s = 0; s < kStrips; ++s) sums[r][s] = zero();
    accumulate<Format>(
        sums, queries, query_bytes_, [&](int s) INLINE_LAMBDA { return keys[s]; }, kStepBytes, dim_ / Format::kDepth,
        [&](int64_t offset) INLINE_LAMBDA {
          if constexpr (kReadsAhead)
            UNROLLED(int s = 0; s < kStrips; ++s) prefetch(ahead[s] + offset);
        });
    if constexpr (std::is_same_v<Format, BytesByHalves> &&
                  kReadsAhead) {  // the scales of the next keys, and of these keys' values
      UNROLLED(int s = 0; s < kStrips; ++s)
        prefetch(ahead[s] + kLanes * dim_), prefetch(keys[s] + 2 * pages_.page_bytes() - kStepBytes);
    }
    [[maybe_unused]] Vec of_keys[kStrips];
    if constexpr (kHasScales)
      UNROLLED(int s = 0; s < kStrips; ++s) of_keys[s] = Format::key_scales(keys[s], dim_);
    UNROLLED(int r = 0; r < kRows; ++r)
      UNROLLED(int s = 0; s < kStrips; ++s) {
        if constexpr (kHasScales) {
          const Vec of_query = splat(*reinterpret_cast<const float*>(queries + r * query_bytes_ + 2 * dim_));
          store(scores[r] + first + s * kLanes, to_float(sums[r][s]) * of_keys[s] * of_query);
        } else {
          store(scores[r] + first + s * kLanes, sums[r][s]);
        }
      }
  }

  NOINLINE void cap_scores(Scores& scores, int num_rows, int64_t first, int64_t end) const {
    const Vec cap = splat(soft_cap_), inverse = splat(1 / soft_cap_);
    for (int r = 0; r < num_rows; ++r) {
      for (int64_t i = first; i < end; i += kLanes)
        store(scores[r] + i, cap * activated<Activation::tanh>(load(scores[r] + i) * inverse));
    }
  }

  template <int kRows> NOINLINE void exponentiate(Scores& scores, int64_t first, int64_t end, Shares& shares,
                                                  float* parts) const {
    Vec tops[kRows], totals[kRows];
    // A finite start, so that a row that sees no key here gets zeros and not NaN.
    UNROLLED(int r = 0; r < kRows; ++r) tops[r] = splat(-1e30f), totals[r] = splat(0);
    for (int64_t i = first; i < end; i += kLanes)
      UNROLLED(int r = 0; r < kRows; ++r) tops[r] = max(load(scores[r] + i), tops[r]);
    UNROLLED(int r = 0; r < kRows; ++r) tops[r] = splat(softmax(parts, r).largest() = lane_max(tops[r]));
    for (int64_t i = first; i < end; i += kLanes) {
      UNROLLED(int r = 0; r < kRows; ++r) {
        const Vec share = exp2<true>(load(scores[r] + i) - tops[r]);
        totals[r] = totals[r] + share;
        if constexpr (kHasScales)
          store(scores[r] + i, share);
        else
          Format::store_inputs(shares[r] + i * Format::kInputBytes, share);
      }
    }
    UNROLLED(int r = 0; r < kRows; ++r) softmax(parts, r).total() = lane_sum(totals[r]);
  }

  // Folds the values' scales into the shares, which are then rounded with one unit for a row's segment.
  NOINLINE void round_shares(Scores& exact, int num_rows, const uint8_t* const* keys, int64_t first_page,
                             int64_t end_page, Shares& shares, float* parts) const {
    Vec scales[kSegmentPages];
    for (int64_t page = first_page; page < end_page; ++page) scales[page] = Format::value_scales(keys[page], dim_);
    for (int r = 0; r < num_rows; ++r) {
      Vec tops = splat(0), totals = splat(0);
      for (int64_t page = first_page; page < end_page; ++page) {
        const Vec share = load(exact[r] + page * kLanes);
        // The scale of a token that is out of sight may be anything.
        const Vec scaled = if_less(splat(0), share, share * scales[page], splat(0));
        store(exact[r] + page * kLanes, scaled);
        tops = max(scaled, tops), totals = totals + scaled;
      }
      const float total = lane_sum(totals), unit = Format::share_unit(lane_max(tops), total, kSegment);
      softmax(parts, r).share_unit() = unit + 0 * total;  // rounding would hide a NaN
      const Vec inverse = splat(unit > 1e-35f ? 1 / unit : 0);
      for (int64_t i = first_page * kLanes; i < end_page * kLanes; i += kLanes)
        store_halves(shares[r] + 2 * i, load(exact[r] + i) * inverse);
    }
  }

  // Reads no step past the keys in sight: what lies there is not this sequence's.
  template <int kRows, int kStrips, bool kReadsAhead>
  NOINLINE void weigh_values(const uint8_t* const* pages, const Shares& shares, int64_t first, int64_t end,
                             int64_t column, float* parts) const {
    constexpr int64_t kPageSteps = kLanes / Format::kDepth;
    const int64_t step_stride = 4 * value_dim_, end_step = ceil_div(end, Format::kDepth);
    typename Format::Sum sums[kRows][kStrips];
    UNROLLED(int r = 0; r < kRows; ++r)
      UNROLLED(int s = 0; s < kStrips; ++s) sums[r][s] = zero();
    for (int64_t step = first / Format::kDepth; step < end_step;) {
      const int64_t page = uint64_t(step) / kPageSteps, num_steps = std::min(end_step, (page + 1) * kPageSteps) - step;
      const int64_t start = (step - page * kPageSteps) * step_stride + 4 * column;
      // Later passes find the values in L2, but too far apart for the hardware to bring them nearer.
      const uint8_t *values = pages[page] + start, *ahead = pages[page + (kReadsAhead ? kPagesAhead : 1)] + start;
      accumulate<Format>(
          sums, shares[0] + step * Format::kPhases * 4, sizeof shares[0],
          [&](int s) INLINE_LAMBDA { return values + s * kStepBytes; }, step_stride, num_steps,
          [&](int64_t offset) INLINE_LAMBDA {
            UNROLLED(int s = 0; s < kStrips; ++s) prefetch(ahead + offset + s * kStepBytes);
          });
      step += num_steps;
    }
    UNROLLED(int r = 0; r < kRows; ++r)
      UNROLLED(int s = 0; s < kStrips; ++s) {
        const Softmax part = softmax(parts, r);
        if constexpr (kHasScales)
          store(part.sums + column + s * kLanes, to_float(sums[r][s]) * splat(part.share_unit()));
        else
          store(part.sums + column + s * kLanes, sums[r][s]);
      }
  }

  const Tensor& queries_;
  const Pages& pages_;
  const Tensor &table_, &key_ranges_, &sinks_;
  const float scale_, soft_cap_;  // with log2(e) in them, since scores go through exp2
  const int64_t dim_, value_dim_, group_, softmax_floats_, query_bytes_;
  const Tensor out_;
  Tensor latent_values_;  // a segment for each thread
};

}  // namespace

Tensor paged_attention(ThreadPool& pool, const Tensor& queries, const Pages* pages, const Tensor& table,
                       const Tensor& key_ranges, float scale, const Tensor& sinks, float soft_cap) {
  require(pages->data && queries.holds_floats() && queries.width % (pages->num_heads * pages->head_dim) == 0,
          "the queries do not fit the keys");
  require(!sinks || sinks.holds_floats(1, queries.width / pages->head_dim), "the sinks do not fit the heads");
  require(table.width == 1 && table.holds_indices(0, pages->num_blocks), "a block id is out of range");
  require(key_ranges.rows == queries.rows && key_ranges.width == 3 && key_ranges.holds_indices(0, INT32_MAX),
          "the views do not fit the queries");
  for (int64_t row = 0; row < key_ranges.rows; ++row) {
    const int32_t* view = key_ranges.integers(row);
    require(view[1] <= view[2] && view[2] <= (table.rows - view[0]) * pages->block_size,
            "a view reaches past its block table");
  }
  if (pages->precision == Precision::float32)
    return Attention<Float32>(queries, *pages, table, key_ranges, scale, sinks, soft_cap).run(pool);
  if (pages->precision == Precision::int16)
    return Attention<HalvesByHalves>(queries, *pages, table, key_ranges, scale, sinks, soft_cap).run(pool);
  if (pages->precision == Precision::int8)
    return Attention<BytesByHalves>(queries, *pages, table, key_ranges, scale, sinks, soft_cap).run(pool);
  return Attention<BFloat16>(queries, *pages, table, key_ranges, scale, sinks, soft_cap).run(pool);
}

// The keys and values go into one block of their own.
Tensor attention(ThreadPool& pool, const Tensor& queries, const Tensor& keys, const Tensor& values,
                 const Tensor& ranges, int64_t head_dim, float scale, Precision precision) {
  require(precision == Precision::float32 || precision == Precision::bfloat16 ||
              (precision == Precision::int16 && head_dim <= kMaxIntegerHeadDim),
          "a tower's keys are float32, bfloat16, or int16 for heads of up to 1,024");
  require(head_dim > 0 && keys && keys.width % head_dim == 0, "the keys are not made of whole heads");
  require(ranges.rows == queries.rows && ranges.width == 2 && ranges.holds_indices(0, keys.rows + 1),
          "a range reaches past the keys");
  Pages pages{precision, 1, round_up(keys.rows + 1, kLanes), keys.width / head_dim, head_dim};
  const std::shared_ptr<uint8_t> memory = allocate(pages.num_heads * pages.block_size / kLanes, 2 * pages.page_bytes());
  pages.data = memory.get();
  const Tensor slots = Tensor::empty(keys.rows, 1, true), table = Tensor::empty(1, 1, true),
               key_ranges = Tensor::empty(ranges.rows, 3, true);
  std::iota(slots.integers(0), slots.integers(keys.rows), 0);
  *table.integers(0) = 0;
  for (int64_t row = 0; row < ranges.rows; ++row)
    *key_ranges.integers(row) = 0, std::copy_n(ranges.integers(row), 2, key_ranges.integers(row) + 1);
  write_kv(pool, &pages, keys, values, slots);
  return paged_attention(pool, queries, &pages, table, key_ranges, scale, {}, 0);
}

}  // namespace whimbrel
