#include "ops/attention/rules.hpp"

#include <ATen/ops/tensor.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "ops/attention/expanded.hpp"
#include "ops/attention/host_rules.hpp"
#include "ops/attention/rule_tensor.hpp"

namespace hearth::detail {
namespace {

namespace planning = kernels::planning;
using kernels::attention::kBlock;
using planning::Program;
using StepKind = planning::Step::Kind;

/// Documents and block layouts exist to skip blocks, so they are taken to keep one in this many.
constexpr int64_t kLikelySparseness = 4;

void check_count(const char* name, int64_t value) {
  TORCH_CHECK(value >= 1 && value <= kUnbounded, "AttentionMask: ", name, " is ", value,
              "; expected 1 to 2^40");
}

void check_integers(const char* name, const Tensor& tensor) {
  TORCH_CHECK(tensor.defined() && at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false),
              "AttentionMask: ", name, " must be a tensor of integers");
}

int64_t blocks_in(int64_t length) { return kernels::ceil_div<int64_t>(length, kBlock); }

void append(Program& program, const planning::Step& step) {
  program.steps[program.length++] = step;
}

struct WindowRule final : MaskRule {
  explicit WindowRule(const planning::Window& window) : window(window) {
    signature = {static_cast<int64_t>(StepKind::Window), window.left, window.right,
                 int64_t{window.top_left}};
  }

  [[nodiscard]] std::optional<Band> band(int64_t queries, int64_t keys) const override {
    const Span first = window.seen({queries, keys}, 0);
    return Band{std::max(first.first, -queries), std::min(first.last, keys)};
  }
  [[nodiscard]] BlockCounts count(int64_t queries, int64_t keys) const override {
    int64_t kept = 0;
    int64_t full = 0;
    for (int64_t query = 0; query < queries; query += kBlock) {
      const Span first = window.seen({queries, keys}, query);
      const Span last = window.seen({queries, keys}, std::min(query + kBlock, queries) - 1);
      // The keys that any query of this block sees, and those that all of them see.
      const Span by_any{std::max<int64_t>(first.first, 0), std::min(last.last, keys - 1)};
      const Span by_all{std::max<int64_t>(last.first, 0), std::min(first.last, keys - 1)};
      if (by_any.size() > 0) kept += by_any.last / kBlock - by_any.first / kBlock + 1;
      if (by_all.size() <= 0) continue;
      const int64_t end = by_all.last == keys - 1 ? blocks_in(keys) : (by_all.last + 1) / kBlock;
      full += std::max<int64_t>(end - blocks_in(by_all.first), 0);
    }
    return {.kept = kept, .partial = kept - full, .likely = kept};
  }
  [[nodiscard]] std::unique_ptr<HostRule> for_host() const override { return host_rule(window); }
  void append_to(Program& program, c10::Device /*device*/) const override {
    append(program, {.kind = StepKind::Window, .window = window});
  }

  planning::Window window;
};

struct PeriodicRule final : MaskRule {
  PeriodicRule(int64_t period, int64_t width, bool follows_query)
      : runs{period, width, follows_query, 0} {
    for (int64_t j = 0; j < kBlock; j += period) runs.multiples |= uint64_t{1} << j;
    same_for_all_queries = !follows_query;
    signature = {static_cast<int64_t>(StepKind::Periodic), period, width, int64_t{follows_query}};
  }

  [[nodiscard]] BlockCounts count(int64_t queries, int64_t keys) const override {
    // The keys that a block of queries sees of one run, and the blocks that those can touch.
    const int64_t reach = runs.width + (runs.follows_query ? kBlock - 1 : 0);
    const int64_t touched = blocks_in(reach - 1) + 1;
    const int64_t run_count = (keys + reach) / runs.period + 1;
    const int64_t kept = blocks_in(queries) * std::min(blocks_in(keys), run_count * touched);
    return {.kept = kept, .partial = kept, .likely = kept};
  }
  [[nodiscard]] std::unique_ptr<HostRule> for_host() const override { return host_rule(runs); }
  void append_to(Program& program, c10::Device /*device*/) const override {
    append(program, {.kind = StepKind::Periodic, .periodic = runs});
  }

  planning::Periodic runs;
};

struct NeighborhoodRule final : MaskRule {
  explicit NeighborhoodRule(const planning::Neighborhood& shape) : shape(shape) {
    signature = {static_cast<int64_t>(StepKind::Neighborhood), shape.grid_width, shape.height,
                 shape.width, int64_t{shape.shifts}};
  }

  void check(int64_t queries, int64_t keys) const override {
    TORCH_CHECK(keys % shape.grid_width == 0 && queries <= keys, "AttentionMask: the grid is ",
                shape.grid_width, " cells wide, and there are ", queries, " queries and ", keys,
                " keys; expected whole rows of keys, and no more queries than keys");
  }
  [[nodiscard]] BlockCounts count(int64_t queries, int64_t keys) const override {
    // Two bounds on what a block of queries touches: whole rows of the grid, and a run of keys for
    // each pair of a row of queries and a row of keys.
    const int64_t query_rows = (kBlock - 1) / shape.grid_width + 2;
    const int64_t height = std::min(shape.height, keys / shape.grid_width);
    const int64_t width = std::min(shape.width, shape.grid_width);
    const int64_t by_rows = blocks_in((query_rows + height - 1) * shape.grid_width) + 1;
    const int64_t by_runs = query_rows * height * (blocks_in(kBlock + width - 1) + 1);
    const int64_t kept = blocks_in(queries) * std::min({blocks_in(keys), by_rows, by_runs});
    return {.kept = kept, .partial = kept, .likely = kept};
  }
  [[nodiscard]] std::unique_ptr<HostRule> for_host() const override { return host_rule(shape); }
  void append_to(Program& program, c10::Device /*device*/) const override {
    append(program, {.kind = StepKind::Neighborhood, .neighborhood = shape});
  }

  planning::Neighborhood shape;
};

struct GlobalRule final : MaskRule {
  /// `ascending` has each position once.
  explicit GlobalRule(const std::vector<int64_t>& ascending)
      : positions(at::tensor(ascending, at::kLong), /*on_gpu=*/false), size(std::ssize(ascending)) {
    signature = {static_cast<int64_t>(StepKind::Global), size};
    signature.insert(signature.end(), ascending.begin(), ascending.end());
    for (int64_t i = 0; i < size; ++i)
      key_blocks += int64_t{i == 0 || ascending[i] / kBlock != ascending[i - 1] / kBlock};
  }

  [[nodiscard]] BlockCounts count(int64_t queries, int64_t keys) const override {
    // The tokens of one block of keys may lie in two blocks of queries.
    const int64_t query_blocks = std::min(size, 2 * key_blocks);
    const int64_t kept = std::min(key_blocks * blocks_in(queries) + query_blocks * blocks_in(keys),
                                  blocks_in_plane(queries, keys));
    return {.kept = kept, .partial = kept, .likely = kept};
  }
  [[nodiscard]] std::unique_ptr<HostRule> for_host() const override {
    return host_rule(planning::Global{positions.on_host().const_data_ptr<int64_t>(), size});
  }
  void append_to(Program& program, c10::Device device) const override {
    append(program, {.kind = StepKind::Global,
                     .global = {static_cast<const int64_t*>(positions.data_on(device)), size}});
  }

  RuleTensor positions;
  int64_t size;
  int64_t key_blocks = 0;  ///< That hold a position.
};

struct DocumentsRule final : MaskRule {
  explicit DocumentsRule(const Tensor& given) : ids(given, at::kLong, /*copy=*/true) {
    batch = given.dim() == 2 ? given.size(0) : 1;
  }

  void check(int64_t queries, int64_t keys) const override {
    TORCH_CHECK(keys == ids.sizes().back() && queries <= keys, "AttentionMask: there are ",
                ids.sizes().back(), " document ids for ", queries, " queries and ", keys,
                " keys; expected one for each key, and no more queries than keys");
  }
  [[nodiscard]] BlockCounts count(int64_t queries, int64_t keys) const override {
    const int64_t all = blocks_in_plane(queries, keys);
    return {.kept = all, .partial = all, .likely = all / kLikelySparseness};
  }
  [[nodiscard]] std::unique_ptr<HostRule> for_host() const override {
    return std::make_unique<HostDocuments>(ids.on_host(), batch);
  }
  void append_to(Program& program, c10::Device device) const override {
    append(program, {.kind = StepKind::Documents,
                     .documents = {static_cast<const int64_t*>(ids.data_on(device)), batch}});
  }

  RuleTensor ids;
};

struct PaddingRule final : MaskRule {
  explicit PaddingRule(const Tensor& given) : lengths(given, at::kLong, /*copy=*/true) {
    batch = given.numel();
    same_for_all_queries = true;
  }

  void check(int64_t /*queries*/, int64_t keys) const override {
    if (lengths.is_on_gpu()) return;
    const auto* length = lengths.on_host().const_data_ptr<int64_t>();
    for (int64_t b = 0; b < batch; ++b) {
      TORCH_CHECK(length[b] >= 0 && length[b] <= keys, "AttentionMask: lengths[", b, "] is ",
                  length[b], "; expected 0 to ", keys, ", the number of keys");
    }
  }
  [[nodiscard]] BlockCounts count(int64_t queries, int64_t keys) const override {
    const int64_t all = blocks_in_plane(queries, keys);
    return {.kept = all, .partial = std::min(blocks_in(queries), all), .likely = all};
  }
  [[nodiscard]] std::unique_ptr<HostRule> for_host() const override {
    const Tensor host = lengths.on_host();
    return host_rule(planning::Padding{host.const_data_ptr<int64_t>(), batch}, host);
  }
  void append_to(Program& program, c10::Device device) const override {
    append(program, {.kind = StepKind::Padding,
                     .padding = {static_cast<const int64_t*>(lengths.data_on(device)), batch}});
  }

  RuleTensor lengths;
};

struct ArrayRule final : MaskRule {
  ArrayRule(const Tensor& given, int64_t size, bool copy)
      : keep(unexpanded(given), at::kBool, copy),
        rows(keep.sizes()[2]),
        columns(given.size(3)),
        size(size) {
    batch = keep.sizes()[0];
    heads = keep.sizes()[1];
    same_for_all_queries = rows == 1;
    array_entries = c10::multiply_integers(keep.sizes());
  }

  [[nodiscard]] planning::Array at_address(const void* data) const {
    return {static_cast<const uint8_t*>(data), batch, heads, rows, keep.sizes()[3], size};
  }
  void check(int64_t queries, int64_t keys) const override {
    const int64_t expected_rows = kernels::ceil_div(queries, size);
    const int64_t expected_columns = kernels::ceil_div(keys, size);
    TORCH_CHECK((rows == expected_rows || rows == 1) && columns == expected_columns,
                "AttentionMask: the ", size > 1 ? "layout" : "mask", " ends in [", rows, ", ",
                columns, "]; expected [", expected_rows, ", ", expected_columns, "] for ", queries,
                " queries and ", keys, " keys");
  }
  [[nodiscard]] BlockCounts count(int64_t queries, int64_t keys) const override {
    const int64_t all = blocks_in_plane(queries, keys);
    const bool fills_whole_blocks = size % kBlock == 0;
    return {.kept = all,
            .partial = fills_whole_blocks ? 0 : all,
            .likely = size == 1 ? all : all / kLikelySparseness};
  }
  [[nodiscard]] std::unique_ptr<HostRule> for_host() const override {
    const Tensor host = keep.on_host();
    return std::make_unique<HostArray>(at_address(host.const_data_ptr()), host);
  }
  void append_to(Program& program, c10::Device device) const override {
    append(program, {.kind = StepKind::Array, .array = at_address(keep.data_on(device))});
  }

  RuleTensor keep;
  int64_t rows;
  int64_t columns;  ///< As given. `keep` holds only one if they were expanded.
  int64_t size;
};

struct CombinedRule final : MaskRule {
  Rule a;
  Rule b;
  bool is_and = false;

  [[nodiscard]] StepKind kind() const { return is_and ? StepKind::And : StepKind::Or; }
  void check(int64_t queries, int64_t keys) const override {
    a->check(queries, keys);
    b->check(queries, keys);
  }
  [[nodiscard]] std::optional<Band> band(int64_t queries, int64_t keys) const override {
    const std::optional<Band> x = a->band(queries, keys);
    const std::optional<Band> y = b->band(queries, keys);
    if (!x || !y) return std::nullopt;
    const Band shared{std::max(x->low, y->low), std::min(x->high, y->high)};
    if (shared.low > shared.high) return std::nullopt;
    return is_and ? shared : Band{std::min(x->low, y->low), std::max(x->high, y->high)};
  }
  [[nodiscard]] BlockCounts count(int64_t queries, int64_t keys) const override {
    const BlockCounts x = a->count(queries, keys);
    const BlockCounts y = b->count(queries, keys);
    const auto join = [&](int64_t first, int64_t second) {
      return is_and ? std::min(first, second)
                    : std::min(first + second, blocks_in_plane(queries, keys));
    };
    const int64_t kept = join(x.kept, y.kept);
    return {.kept = kept,
            .partial = std::min(x.partial + y.partial, kept),
            .likely = join(x.likely, y.likely)};
  }
  [[nodiscard]] std::unique_ptr<HostRule> for_host() const override {
    return host_rule(HostPair{a->for_host(), b->for_host(), is_and});
  }
  void append_to(Program& program, c10::Device device) const override {
    // The larger operand goes first, which keeps the program's stack shallow.
    const bool a_first = a->rule_count >= b->rule_count;
    (a_first ? a : b)->append_to(program, device);
    (a_first ? b : a)->append_to(program, device);
    append(program, {.kind = kind(), .window = {}});
  }
  void note_capture() const override {
    MaskRule::note_capture();
    a->note_capture();
    b->note_capture();
  }
};

}  // namespace

Rule window_rule(std::optional<int64_t> left, std::optional<int64_t> right, Alignment alignment) {
  TORCH_CHECK(left.value_or(0) >= 0 && right.value_or(0) >= 0, "AttentionMask: a window reaches ",
              std::min(left.value_or(0), right.value_or(0)),
              " keys; expected 0 or more, or no value for no bound");
  return std::make_shared<WindowRule>(planning::Window{
      std::min(left.value_or(kUnbounded), kUnbounded),
      std::min(right.value_or(kUnbounded), kUnbounded), alignment == Alignment::TopLeft});
}

Rule dilated_rule(int64_t step) {
  check_count("step", step);
  return std::make_shared<PeriodicRule>(step, /*width=*/1, /*follows_query=*/true);
}

Rule strided_rule(int64_t stride, int64_t width) {
  check_count("stride", stride);
  TORCH_CHECK(width >= 1 && width <= stride, "AttentionMask: width is ", width,
              "; expected 1 to the stride, ", stride);
  return std::make_shared<PeriodicRule>(stride, width, /*follows_query=*/false);
}

Rule neighborhood_rule(int64_t grid_width, int64_t height, int64_t width, GridBorder border) {
  check_count("grid_width", grid_width);
  check_count("window_height", height);
  check_count("window_width", width);
  TORCH_CHECK(height % 2 == 1 && width % 2 == 1, "AttentionMask: the neighbourhood is ", height,
              " by ", width, "; expected odd sizes, so that the query is at its centre");
  return std::make_shared<NeighborhoodRule>(
      planning::Neighborhood{grid_width, height, width, border == GridBorder::Shift});
}

Rule global_rule(std::vector<int64_t> positions) {
  std::ranges::sort(positions);
  TORCH_CHECK(positions.empty() || positions[0] >= 0, "AttentionMask: a global token is at ",
              positions[0], "; expected 0 or more");
  positions.erase(std::ranges::unique(positions).begin(), positions.end());
  return std::make_shared<GlobalRule>(positions);
}

Rule documents_rule(const Tensor& ids) {
  check_integers("ids", ids);
  TORCH_CHECK(ids.dim() == 1 || ids.dim() == 2, "AttentionMask: ids has shape ", ids.sizes(),
              "; expected [Lk] or [B, Lk]");
  return std::make_shared<DocumentsRule>(ids);
}

Rule padding_rule(const Tensor& lengths) {
  check_integers("lengths", lengths);
  TORCH_CHECK(lengths.dim() == 1, "AttentionMask: lengths has shape ", lengths.sizes(),
              "; expected [B]");
  return std::make_shared<PaddingRule>(lengths);
}

void check_mask_array(const Tensor& keep) {
  TORCH_CHECK(keep.defined() && keep.layout() == at::kStrided,
              "AttentionMask: expected a dense bool tensor");
  TORCH_CHECK(keep.scalar_type() == at::kBool, "AttentionMask: the mask has type ",
              keep.scalar_type(),
              "; pass a bool tensor where true keeps, or pass additive scores as the bias");
  TORCH_CHECK(keep.dim() == 2 || keep.dim() == 4, "AttentionMask: the mask has shape ",
              keep.sym_sizes(), "; pass [Lq, Lk] or [B, H, Lq, Lk]",
              keep.dim() == 3
                  ? ": mask.unsqueeze(1) for one per sample, or mask.unsqueeze(0) for one per head"
                  : "");
}

Rule array_rule(const Tensor& keep, int64_t size, bool copy) {
  check_count("size", size);
  check_mask_array(keep);
  const Tensor array = keep.dim() == 2 ? keep.unsqueeze(0).unsqueeze(0) : keep;
  return std::make_shared<ArrayRule>(array, size, copy);
}

Rule combined_rule(Rule a, Rule b, bool is_and) {
  const auto common = [](const char* what, int64_t x, int64_t y) {
    TORCH_CHECK(x == y || x == 1 || y == 1, "AttentionMask: cannot combine masks for ", x, " and ",
                y, ' ', what);
    return x == 1 ? y : x;
  };
  auto rule = std::make_shared<CombinedRule>();
  rule->is_and = is_and;
  rule->batch = common("samples", a->batch, b->batch);
  rule->heads = common("heads", a->heads, b->heads);
  rule->same_for_all_queries = a->same_for_all_queries && b->same_for_all_queries;
  rule->rule_count = a->rule_count + b->rule_count;
  rule->array_entries = a->array_entries + b->array_entries;
  if (!a->signature.empty() && !b->signature.empty()) {
    rule->signature = {static_cast<int64_t>(rule->kind())};
    for (const Rule& side : {a, b})
      rule->signature.insert(rule->signature.end(), side->signature.begin(), side->signature.end());
  }
  rule->a = std::move(a);
  rule->b = std::move(b);
  return rule;
}

}  // namespace hearth::detail
