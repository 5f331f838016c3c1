// Attention in plain ATen calls: the reference for the kernels, and their fallback. It goes one
// chunk of 64 queries at a time. A chunk gathers the blocks of keys that the plan lists for it in
// any sample or head, and masks the scores.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>

#include "ops/attention/attention.hpp"
#include "ops/attention/rule_tensor.hpp"
#include "ops/autograd.hpp"

namespace hearth::detail {
namespace {

using kernels::attention::kBlock;

/// The order of the inputs, and of their gradients, in a `variable_list`.
enum Input : uint8_t { Q, K, V, Bias };

// The dimensions of [batch, heads, queries, keys], as in the scores and the bias.
constexpr int kQueryDim = 2;
constexpr int kKeyDim = 3;
/// The dimension of the keys in k and v.
constexpr int kLengthDim = 2;

/// `Chunks::words_` starts with an empty pattern and a full one, which `kFull` (-1) maps to.
constexpr int64_t kFirstPattern = 2;

struct Chunk {
  int64_t first;
  int64_t count;
  Tensor keys;  ///< Their indices.
  Tensor keep;  ///< bool [plan's batch, plan's heads, count, keys]
};

class Chunks {
 public:
  /// This waits for the device once, to read the plan's lists.
  explicit Chunks(const Attention& arguments) : a_(arguments) {
    const MaskPlan plan = a_.mask();
    batch_ = plan.batch().expect_int();
    heads_ = plan.heads().expect_int();
    tabulate(plan);
    const Tensor partial = plan.bits().view({-1, 2, kBlock}).select(1, MaskPlan::ByQuery);
    const auto prepend = [](const Tensor& patterns, int64_t word) {
      return at::constant_pad_nd(patterns, {0, 0, 1, 0}, word);
    };
    words_ = prepend(prepend(partial, ~int64_t{0}), 0);
  }

  [[nodiscard]] int64_t size() const { return kernels::ceil_div<int64_t>(a_.q.size(2), kBlock); }

  [[nodiscard]] Chunk operator[](int64_t index) const {
    const auto [start, listed, key_count] =
        places_[std::min<int64_t>(index, std::ssize(places_) - 1)];
    const Tensor starts = tables_.narrow(0, start, listed);
    const Tensor table = tables_.narrow(0, start + listed, batch_ * heads_ * listed);
    const int64_t count = std::min<int64_t>(kBlock, a_.q.size(2) - index * kBlock);
    const Tensor bit_positions = at::arange(kBlock, words_.options());
    const Tensor words = words_.index_select(0, table).view({batch_, heads_, listed, kBlock});
    // Unpacks each word into 64 bools: [batch, heads, queries, listed blocks, keys of a block].
    const Tensor keep = words.transpose(2, 3)
                            .narrow(2, 0, count)
                            .unsqueeze(4)
                            .bitwise_right_shift(bit_positions)
                            .bitwise_and(1)
                            .ne(0);
    return {index * kBlock, count,
            starts.unsqueeze(1).add(bit_positions).flatten().narrow(0, 0, key_count),
            keep.flatten(3).narrow(3, 0, key_count)};
  }

  /// Whether an input has a row for each query.
  [[nodiscard]] static bool is_by_query(int input, const Tensor& whole) {
    return input == Q || (input == Bias && whole.size(kQueryDim) != 1);
  }

  /// The rows of that input, or of its gradient, that a chunk's queries select.
  [[nodiscard]] static Tensor query_rows(const Chunk& chunk, int input, const Tensor& whole) {
    return is_by_query(input, whole) ? whole.narrow(kQueryDim, chunk.first, chunk.count) : whole;
  }

  /// The dimension of that input which runs over the keys, or -1.
  [[nodiscard]] static int key_dimension(int input, const Tensor& whole) {
    if (input == Bias) return whole.size(kKeyDim) != 1 ? kKeyDim : -1;
    return input == Q ? -1 : kLengthDim;
  }

  /// The chunk's part of each input, in the accumulator type.
  [[nodiscard]] static variable_list parts(const Chunk& chunk, const variable_list& inputs) {
    variable_list parts(inputs.size());
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (!inputs[i].defined()) continue;
      const Tensor rows = query_rows(chunk, i, inputs[i]);
      const int keys = key_dimension(i, rows);
      parts[i] = (keys < 0 ? rows : rows.index_select(keys, chunk.keys))
                     .to(accumulator_type(inputs[Q].scalar_type()));
    }
    return parts;
  }

  [[nodiscard]] Tensor attend(const Chunk& chunk, const variable_list& parts) const {
    const Tensor& q = parts[Q];
    const int64_t batch = q.size(0);
    const int64_t heads = q.size(1);
    const int64_t key_heads = parts[K].size(1);
    const int64_t keys = chunk.keys.numel();
    // The queries of a group of heads go through their keys as one longer block.
    const auto grouped = [&](const Tensor& t) {
      return t.reshape(
          {batch, key_heads, heads / std::max<int64_t>(key_heads, 1) * chunk.count, t.size(3)});
    };
    // A weight of zero would not cancel NaN or infinity in a key that no query sees.
    Tensor seen = chunk.keep.any(kQueryDim);
    if (heads_ > 1) seen = seen.view({batch_, key_heads, heads / key_heads, keys}).any(2);
    const Tensor unseen = seen.logical_not().unsqueeze(3);
    const Tensor k = parts[K].masked_fill(unseen, 0);
    const Tensor v = parts[V].masked_fill(unseen, 0);
    Tensor scores = grouped(q.mul(a_.scale)).matmul(k.mT()).view({batch, heads, chunk.count, keys});
    if (parts[Bias].defined()) scores = scores.add(parts[Bias]);
    scores = scores.masked_fill(chunk.keep.logical_not(), -std::numeric_limits<float>::infinity());
    if (keys > 0)
      scores =
          scores.sub(scores.detach().amax(kKeyDim, true).clamp_min(lowest_score(q.scalar_type())));
    Tensor weights = scores.exp();
    const Tensor sums = weights.sum(kKeyDim, true);
    if (a_.dropout_p > 0) {
      const auto longs = chunk.keys.options();
      const Tensor rows =
          at::arange(batch * heads, longs)
              .mul(a_.q.size(2))
              .view({batch, heads, 1, 1})
              .add(at::arange(chunk.first, chunk.first + chunk.count, longs).unsqueeze(1));
      weights =
          weights.mul(dropout_factors(rows, chunk.keys, a_.seed, a_.dropout_p, q.scalar_type()));
    }
    return grouped(weights).matmul(v).view(q.sizes()).div(sums.masked_fill(sums.eq(0), 1));
  }

  /// The whole output. In grad mode this keeps every chunk's scores.
  [[nodiscard]] Tensor attend_all(const variable_list& inputs) const {
    if (size() == 0) return inputs[Q].clone();
    variable_list outs;
    for (int64_t index = 0; index < size(); ++index) {
      const Chunk chunk = (*this)[index];
      outs.push_back(attend(chunk, parts(chunk, inputs)).to(inputs[Q].scalar_type()));
    }
    return at::cat(outs, kQueryDim);
  }

 private:
  /// Where a block of queries has its part of `tables_`.
  struct Place {
    int64_t start;
    int64_t listed;  ///< Blocks of keys.
    int64_t key_count;
  };

  void tabulate(const MaskPlan& plan) {
    const auto array = [&](MaskPlan::Array which) {
      return plan.get(MaskPlan::ByQuery, which).to(at::kLong);
    };
    const Tensor lists = read_on_host(
        at::cat({array(MaskPlan::Blocks), array(MaskPlan::Patterns), array(MaskPlan::Offsets)}));
    const auto* blocks = lists.const_data_ptr<int64_t>();
    const int64_t* patterns = blocks + plan.entries().expect_int();
    const int64_t* offsets = patterns + plan.entries().expect_int();
    const int64_t planes = batch_ * heads_;
    const int64_t lists_per_plane = MaskPlan::blocks_in(plan.queries()).expect_int();
    std::vector<int64_t> tables;
    for (int64_t index = 0; index < lists_per_plane; ++index) {
      const auto for_each_entry = [&](const auto& visit) {
        for (int64_t plane = 0; plane < planes; ++plane) {
          const int64_t list = plane * lists_per_plane + index;
          for (int64_t entry = offsets[list]; entry < offsets[list + 1]; ++entry)
            visit(plane, entry);
        }
      };
      std::map<int64_t, int64_t> columns;  // Each listed block's position among those gathered.
      for_each_entry([&](int64_t, int64_t entry) { columns[blocks[entry]] = 0; });
      Place& place = places_.emplace_back(Place{std::ssize(tables), std::ssize(columns), 0});
      for (auto& [block, column] : columns) {
        column = place.key_count / kBlock;
        tables.push_back(block * kBlock);
        place.key_count += std::min<int64_t>(kBlock, a_.k.size(2) - block * kBlock);
      }
      const int64_t first = std::ssize(tables);
      tables.resize(first + planes * place.listed);
      for_each_entry([&](int64_t plane, int64_t entry) {
        tables[first + plane * place.listed + columns[blocks[entry]]] =
            patterns[entry] + kFirstPattern;
      });
    }
    tables_ = upload(at::tensor(tables, at::kLong), a_.q.device());
  }

  const Attention& a_;
  int64_t batch_;
  int64_t heads_;
  std::vector<Place> places_;
  /// For each block of queries: the first key of each listed block, and then for each plane and
  /// listed block an index into `words_`.
  Tensor tables_;
  Tensor words_;
};

}  // namespace

Tensor attention_composite(const Attention& a) {
  const NoAutocast no_autocast;
  record_stream(a.plan);  // Backward runs on this stream too.
  return Chunks(a).attend_all({a.q, a.k, a.v, four_dimensional(a.bias)});
}

variable_list attention_composite_gradients(const Attention& a, const Tensor& grad_out) {
  const NoAutocast no_autocast;
  const Chunks chunks(a);
  if (at::GradMode::is_enabled()) {
    return differentiable_gradients(
        {a.q, a.k, a.v, a.bias}, {grad_out}, [&](const variable_list& in) {
          return variable_list{
              chunks.attend_all({in[Q], in[K], in[V], four_dimensional(in[Bias])})};
        });
  }
  const variable_list inputs{a.q, a.k, a.v, four_dimensional(a.bias)};
  const int count = needs_grad(a.bias) ? Bias + 1 : V + 1;
  variable_list grads(inputs.size());
  for (int i = 0; i < count; ++i) {
    const at::ScalarType type = inputs[i].scalar_type();
    // Where each chunk has rows of its own, nothing is summed.
    grads[i] = inputs[i].new_zeros(
        inputs[i].sizes(), Chunks::is_by_query(i, inputs[i]) ? type : accumulator_type(type));
  }
  for (int64_t index = 0; index < chunks.size(); ++index) {
    const Chunk chunk = chunks[index];
    variable_list parts = Chunks::parts(chunk, inputs);
    for (Tensor& part : parts) part = part.defined() ? part.detach().requires_grad_() : part;
    Tensor out;
    {
      const at::AutoGradMode grad_mode(true);
      out = chunks.attend(chunk, parts);
    }
    const variable_list found =
        torch::autograd::grad({out}, {parts.begin(), parts.begin() + count},
                              {Chunks::query_rows(chunk, Q, grad_out).to(out.scalar_type())});
    for (int i = 0; i < count; ++i) {
      const Tensor rows = Chunks::query_rows(chunk, i, grads[i]);
      const int keys = Chunks::key_dimension(i, rows);
      const Tensor term = found[i].to(rows.scalar_type());
      if (keys < 0) {
        rows.add_(term);
      } else {
        rows.index_add_(keys, chunk.keys, term);
      }
    }
  }
  if (needs_grad(a.bias)) grads[Bias] = grads[Bias].view(a.bias.sizes());
  return grads;
}

}  // namespace hearth::detail
