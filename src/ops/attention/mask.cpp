#include <ATen/ops/empty.h>

#include <bit>
#include <deque>
#include <iomanip>
#include <mutex>

#include "ops/attention/plan.hpp"
#include "ops/dispatch.hpp"

namespace hearth {
namespace {

using kernels::attention::kBlock;

/// Calls `visit(plane, query, first key, bits)` for each row of each block that is not empty.
template <class F>
void for_each_row(const std::vector<at::Tensor>& tensors, int64_t queries, int64_t keys,
                  const F& visit) {
  const auto plan =
      detail::MaskPlan({"AttentionMask", "the mask", at::empty({0})}, tensors).for_kernel(queries);
  for (int64_t list = 0; list < plan.batch * plan.heads * plan.query_blocks; ++list) {
    const int64_t first_query = list % plan.query_blocks * kBlock;
    for (int64_t entry = plan.by_query.offsets[list]; entry < plan.by_query.offsets[list + 1];
         ++entry) {
      const int64_t first_key = int64_t{plan.by_query.blocks[entry]} * kBlock;
      const int64_t pattern = plan.by_query.patterns[entry];
      for (int64_t i = 0; i < kBlock && first_query + i < queries; ++i) {
        visit(list / plan.query_blocks, first_query + i, first_key,
              pattern == kernels::attention::kFull ? detail::bit_span(0, keys - first_key - 1)
                                                   : plan.bits[2 * pattern * kBlock + i]);
      }
    }
  }
}

}  // namespace

struct AttentionMask::State {
  struct Planned {
    std::tuple<int64_t, int64_t, c10::Device> key;
    std::vector<at::Tensor> plan;
    bool captured = false;  ///< A graph may replay with its addresses, so it stays.
  };

  explicit State(detail::Rule made) : rule(std::move(made)) {}

  const detail::Rule rule;
  std::mutex mutex;
  std::deque<Planned> plans;
};

AttentionMask::AttentionMask(detail::Rule rule)
    : state_(std::make_shared<State>(std::move(rule))) {}

AttentionMask::AttentionMask() {
  // Shared, so that calls without a mask find their plans too. Never freed, since those may be on a
  // GPU.
  static const auto* const everything = new AttentionMask(window(std::nullopt, std::nullopt));
  state_ = everything->state_;
}

AttentionMask::AttentionMask(const at::Tensor& keep) : AttentionMask(blocks(keep, 1)) {}

AttentionMask AttentionMask::window(std::optional<int64_t> left, std::optional<int64_t> right,
                                    Alignment alignment) {
  return AttentionMask(detail::window_rule(left, right, alignment));
}

AttentionMask AttentionMask::dilated(int64_t step) {
  return AttentionMask(detail::dilated_rule(step));
}

AttentionMask AttentionMask::strided(int64_t stride, int64_t width) {
  return AttentionMask(detail::strided_rule(stride, width));
}

AttentionMask AttentionMask::global_tokens(std::vector<int64_t> positions) {
  return AttentionMask(detail::global_rule(std::move(positions)));
}

AttentionMask AttentionMask::documents(const at::Tensor& ids) {
  return AttentionMask(detail::documents_rule(ids));
}

AttentionMask AttentionMask::key_padding(const at::Tensor& lengths) {
  return AttentionMask(detail::padding_rule(lengths));
}

AttentionMask AttentionMask::blocks(const at::Tensor& layout, int64_t size) {
  return AttentionMask(detail::array_rule(layout, size, /*copy=*/true));
}

AttentionMask AttentionMask::operator&(const AttentionMask& other) const {
  return AttentionMask(detail::combined_rule(state_->rule, other.state_->rule, /*both=*/true));
}

AttentionMask AttentionMask::operator|(const AttentionMask& other) const {
  return AttentionMask(detail::combined_rule(state_->rule, other.state_->rule, /*both=*/false));
}

std::vector<at::Tensor> AttentionMask::plan(int64_t q_len, int64_t k_len,
                                            c10::Device device) const {
  constexpr int kPlansKept = 16;
  const std::tuple key{q_len, k_len, device};
  const std::scoped_lock lock(state_->mutex);
  std::deque<State::Planned>& plans = state_->plans;
  auto known = std::ranges::find(plans, key, &State::Planned::key);
  if (known == plans.end()) {
    detail::check_not_tracing("an AttentionMask");
    if (std::ranges::count(plans, false, &State::Planned::captured) >= kPlansKept) {
      const auto oldest = std::ranges::find(plans, false, &State::Planned::captured);
      detail::synchronize(std::get<c10::Device>(oldest->key));  // A stream may still be reading it.
      plans.erase(oldest);
    }
    known =
        plans.insert(plans.end(), {key, detail::plan_mask(*state_->rule, q_len, k_len, device)});
  }
  known->captured = known->captured || detail::is_capturing(device);
  return known->plan;
}

double AttentionMask::density(int64_t q_len, int64_t k_len) const {
  int64_t kept = 0;
  for_each_row(plan(q_len, k_len, at::kCPU), q_len, k_len,
               [&](int64_t, int64_t, int64_t, uint64_t bits) { kept += std::popcount(bits); });
  const int64_t planes = state_->rule->batch * state_->rule->heads;
  return kept == 0 ? 0
                   : static_cast<double>(kept) / static_cast<double>(planes * q_len) /
                         static_cast<double>(k_len);
}

std::string AttentionMask::picture(int64_t q_len, int64_t k_len, int64_t size) const {
  TORCH_CHECK(size >= 1, "AttentionMask: the picture's size is ", size, "; expected at least 1");
  const std::vector<at::Tensor> tensors = plan(q_len, k_len, at::kCPU);
  const int64_t cell = std::max<int64_t>(kernels::ceil_div(std::max(q_len, k_len), size), 1);
  const int64_t rows = kernels::ceil_div(q_len, cell);
  const int64_t columns = kernels::ceil_div(k_len, cell);
  std::vector<int64_t> kept(rows * columns);
  for_each_row(
      tensors, q_len, k_len, [&](int64_t plane, int64_t query, int64_t first, uint64_t bits) {
        for (int64_t c = first / cell; plane == 0 && c < columns && c * cell < first + kBlock;
             ++c) {
          kept[query / cell * columns + c] +=
              std::popcount(bits & detail::bit_span(c * cell - first, (c + 1) * cell - 1 - first));
        }
      });
  std::ostringstream out;
  out << q_len << " x " << k_len << ", " << std::setprecision(3) << 100 * density(q_len, k_len)
      << "% kept\n";
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      const int64_t area = std::min(cell, q_len - r * cell) * std::min(cell, k_len - c * cell);
      const int64_t count = kept[r * columns + c];
      out << ".+#"[int{count > 0} + int{count == area}];
    }
    out << '\n';
  }
  return out.str();
}

at::Tensor AttentionMask::to_dense(int64_t q_len, int64_t k_len) const {
  const std::vector<at::Tensor> tensors = plan(q_len, k_len, at::kCPU);
  at::Tensor array =
      at::empty({state_->rule->batch, state_->rule->heads, q_len, k_len}, at::kBool).zero_();
  bool* data = array.mutable_data_ptr<bool>();
  for_each_row(tensors, q_len, k_len,
               [&](int64_t plane, int64_t query, int64_t first, uint64_t bits) {
                 for (; bits != 0; bits &= bits - 1)
                   data[(plane * q_len + query) * k_len + first + std::countr_zero(bits)] = true;
               });
  return array;
}

}  // namespace hearth
