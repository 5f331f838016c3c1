#include <bit>
#include <iomanip>
#include <list>
#include <map>
#include <mutex>

#include "ops/attention/plan.hpp"
#include "ops/cached.hpp"

namespace hearth {

struct AttentionMask::State {
  /// The lengths, the device, the GPU's planner where that may make the plan, and whether the plan
  /// is for the kernels or only for inspecting the mask.
  using Key = std::tuple<int64_t, int64_t, c10::Device, const kernels::planning::Kernels*, bool>;

  struct Planned {
    Key key;
    std::vector<at::Tensor> plan;
    detail::StreamMark made;
    bool captured = false;  ///< A CUDA graph may replay with its addresses, so it stays.
  };

  explicit State(detail::Rule made) : rule(std::move(made)) {}

  /// The same state for equal rules, so that an equal mask made later finds the same plans.
  static std::shared_ptr<State> shared_for(detail::Rule rule) {
    constexpr size_t kStatesKept = 32;
    // Never freed, since the plans may be on a GPU whose runtime has ended by then.
    static auto* const known = new std::map<std::vector<int64_t>, std::shared_ptr<State>>;
    static std::mutex known_mutex;
    const std::scoped_lock lock(known_mutex);
    if (const auto found = known->find(rule->signature); found != known->end())
      return found->second;
    if (known->size() >= kStatesKept) {
      std::erase_if(*known, [](const auto& entry) {
        return entry.second.use_count() == 1 && !entry.second->rule->captured;
      });
    }
    auto state = std::make_shared<State>(std::move(rule));
    known->emplace(state->rule->signature, state);
    return state;
  }

  /// An old plan is simply dropped: each op has told the allocator which stream reads it.
  template <class F>
  std::vector<at::Tensor> plan_for(const Key& key, bool capturing, const F& make) {
    constexpr int kPlansKept = 16;
    const std::scoped_lock lock(mutex);
    auto known = std::ranges::find(plans, key, &Planned::key);
    if (known == plans.end()) {
      detail::check_not_tracing("an AttentionMask");
      if (capturing) return make();  // Not cached: only a replay will fill this plan.
      if (std::ranges::count(plans, false, &Planned::captured) >= kPlansKept)
        plans.erase(std::ranges::find(plans, false, &Planned::captured));
      known = plans.insert(plans.end(),
                           Planned{key, make(), detail::StreamMark(std::get<c10::Device>(key))});
    }
    known->made.join();
    if (capturing) {
      known->captured = true;
      rule->note_capture();
    }
    return known->plan;
  }

  std::vector<at::Tensor> host_plan(int64_t queries, int64_t keys) {
    return plan_for({queries, keys, at::kCPU, nullptr, /*for_kernels=*/false}, /*capturing=*/false,
                    [&] {
                      detail::check_lengths(*rule, queries, keys);
                      return detail::plan_on_host(*rule, queries, keys, at::kCPU);
                    });
  }

  const detail::Rule rule;
  std::mutex mutex;
  std::list<Planned> plans;
};

const detail::MaskRule& detail::MaskAccess::rule(const AttentionMask& mask) {
  return *mask.state_->rule;
}

AttentionMask::AttentionMask(detail::Rule rule)
    : state_(rule->signature.empty() ? std::make_shared<State>(std::move(rule))
                                     : State::shared_for(std::move(rule))) {}

AttentionMask::AttentionMask() {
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

AttentionMask AttentionMask::neighborhood_2d(int64_t grid_width, int64_t window_height,
                                             int64_t window_width, GridBorder border) {
  return AttentionMask(detail::neighborhood_rule(grid_width, window_height, window_width, border));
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
  return AttentionMask(detail::combined_rule(state_->rule, other.state_->rule, /*is_and=*/true));
}

AttentionMask AttentionMask::operator|(const AttentionMask& other) const {
  return AttentionMask(detail::combined_rule(state_->rule, other.state_->rule, /*is_and=*/false));
}

std::vector<at::Tensor> AttentionMask::plan(int64_t q_len, int64_t k_len,
                                            c10::Device device) const {
  device = detail::with_index(device);
  return state_->plan_for(
      {q_len, k_len, device, detail::device_planner(device), /*for_kernels=*/true},
      detail::is_capturing(device),
      [&] { return detail::plan_mask(*state_->rule, q_len, k_len, device); });
}

double AttentionMask::density(int64_t q_len, int64_t k_len) const {
  int64_t kept = 0;
  const std::vector<at::Tensor> tensors = state_->host_plan(q_len, k_len);
  for_each_row(detail::host_plan_of(tensors), detail::MaskPlan::ByQuery,
               [&](int64_t, int64_t, int64_t, uint64_t bits) { kept += std::popcount(bits); });
  const int64_t planes = state_->rule->batch * state_->rule->heads;
  return kept == 0 ? 0
                   : static_cast<double>(kept) / static_cast<double>(planes * q_len) /
                         static_cast<double>(k_len);
}

std::string AttentionMask::picture(int64_t q_len, int64_t k_len, int64_t size) const {
  TORCH_CHECK(size >= 1, "AttentionMask: the picture's size is ", size, "; expected at least 1");
  const std::vector<at::Tensor> tensors = state_->host_plan(q_len, k_len);
  const int64_t cell = std::max<int64_t>(kernels::ceil_div(std::max(q_len, k_len), size), 1);
  const int64_t rows = kernels::ceil_div(q_len, cell);
  const int64_t columns = kernels::ceil_div(k_len, cell);
  std::vector<int64_t> kept(rows * columns);
  for_each_row(
      detail::host_plan_of(tensors), detail::MaskPlan::ByQuery,
      [&](int64_t plane, int64_t query, int64_t first, uint64_t bits) {
        for (int64_t c = first / cell;
             plane == 0 && c < columns && c * cell < first + kernels::attention::kBlock; ++c) {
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
      if (count == 0) {
        out << '.';
      } else {
        out << (count == area ? '#' : '+');
      }
    }
    out << '\n';
  }
  return out.str();
}

at::Tensor AttentionMask::to_dense(int64_t q_len, int64_t k_len) const {
  return detail::array_of_plan(state_->host_plan(q_len, k_len), detail::MaskPlan::ByQuery);
}

}  // namespace hearth
