// Plans a mask on its GPU. The arrays are sized by the rule's bounds, so the host never waits.
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/InferenceMode.h>

#include "ops/attention/plan.hpp"
#include "ops/attention/rule_tensor.hpp"
#include "ops/dispatch.hpp"

namespace hearth::detail {
namespace {

constexpr int64_t kPatternWords = 2 * kernels::attention::kBlock;

kernels::planning::Program program_of(const MaskRule& rule, int64_t queries, int64_t keys,
                                      c10::Device device) {
  kernels::planning::Program program{rule.batch, rule.heads, queries, keys, 0, {}};
  if (is_capturing(device)) rule.note_capture();
  rule.append_to(program, device);
  return program;
}

/// Every kind of rule, over full, partial and empty blocks, with ragged ends.
Rule trial_rule(int64_t keys) {
  const auto on_host = [](const std::vector<int64_t>& values) {
    return at::tensor(values, at::kLong);
  };
  const auto either = [](Rule a, Rule b) {
    return combined_rule(std::move(a), std::move(b), false);
  };
  const auto both = [](Rule a, Rule b) { return combined_rule(std::move(a), std::move(b), true); };
  std::vector<int64_t> ids(keys);
  std::fill(ids.begin() + keys * 3 / 4, ids.end(), 1);
  const Rule layout = array_rule(on_host({1, 0, 1}).to(at::kBool).view({1, 3}), 70, /*copy=*/false);
  const Rule scattered = either(both(dilated_rule(7), layout),
                                neighborhood_rule(/*grid_width=*/20, 5, 3, GridBorder::Shift));
  return both(
      either(either(documents_rule(on_host(ids)), global_rule({1})), scattered),
      both(window_rule(140, 70, Alignment::BottomRight), padding_rule(on_host({keys, keys / 4}))));
}

/// Both ways of writing a mask, against the host's plan.
Trial planner_trial() {
  return {{}, [](Path path, c10::Device device) -> std::vector<Tensor> {
            constexpr int64_t kQueries = 70;
            constexpr int64_t kKeys = 200;
            const Rule rule = trial_rule(kKeys);
            const bool reference = path == Path::Composite;
            std::vector<Tensor> plan = reference ? plan_on_host(*rule, kQueries, kKeys, at::kCPU)
                                                 : plan_on_device(*rule, kQueries, kKeys, device);
            for (Tensor& tensor : plan) tensor = tensor.cpu();
            const Tensor by_query = array_of_plan(plan, MaskPlan::ByQuery);
            const Tensor expanded =
                reference ? by_query : array_on_device(*rule, kQueries, kKeys, device).cpu();
            return {by_query.to(at::kFloat), array_of_plan(plan, MaskPlan::ByKey).to(at::kFloat),
                    expanded.to(at::kFloat)};
          }};
}

}  // namespace

const kernels::planning::Kernels* device_planner(c10::Device device) {
  if (!missing_kernels(Path::GpuKernel, device, {Family::planning}).empty()) return nullptr;
  return KernelLaunch(Path::GpuKernel, device, {Family::planning}).kernels().planning;
}

bool runs_on_device(const MaskRule& rule, c10::Device device) {
  return device_planner(device) != nullptr && rule.rule_count <= kernels::planning::kMaxRules &&
         first_use_obstacle("mask_plan", at::empty({0}, at::device(device).dtype(at::kFloat)),
                            planner_trial(), /*forced=*/true)
             .empty();
}

bool fits_device_planner(const MaskRule& rule, int64_t queries, int64_t keys) {
  // Where a rule's tensors decide which blocks are partial, each block needs room for a pattern.
  // That grows with the square of the length, and the host's planner needs none of it.
  constexpr double kAlwaysAllowed = 32 << 20;
  constexpr double kAllowedPerToken = 2 << 10;
  constexpr double kCellBytes = kernels::planning::kFlags * sizeof(int32_t);
  constexpr double kPatternBytes = kPatternWords * sizeof(uint64_t);
  const auto planes = static_cast<double>(rule.batch * rule.heads);
  const double cells = planes * static_cast<double>(blocks_in_plane(queries, keys));
  if (cells == 0 || cells > kernels::planning::kMaxCells) return false;
  const double patterns = planes * static_cast<double>(rule.count(queries, keys).partial);
  const double bytes = cells * kCellBytes + patterns * kPatternBytes;
  const bool holds_tensors = rule.signature.empty();
  const double tokens = holds_tensors ? planes * static_cast<double>(std::max(queries, keys)) : 0;
  return bytes <=
         kAlwaysAllowed + tokens * kAllowedPerToken + static_cast<double>(rule.array_entries);
}

std::vector<Tensor> plan_on_device(const MaskRule& rule, int64_t queries, int64_t keys,
                                   c10::Device device) {
  const c10::InferenceMode usable_in_training(false);
  const KernelLaunch launch(Path::GpuKernel, device, {Family::planning});
  const kernels::planning::Program program = program_of(rule, queries, keys, device);
  const auto ints = at::device(device).dtype(at::kInt);
  const auto longs = at::device(device).dtype(at::kLong);
  const int64_t planes = rule.batch * rule.heads;
  const BlockCounts most = rule.count(queries, keys);

  std::vector<Tensor> plan;
  const auto add = [&](int64_t size, const at::TensorOptions& options) {
    return plan.emplace_back(at::empty({size}, options)).mutable_data_ptr();
  };
  const auto add_lists = [&](int64_t blocks) {
    return kernels::planning::PlanArrays::Lists{
        static_cast<int64_t*>(add(planes * blocks + 1, longs)),
        static_cast<int32_t*>(add(planes * most.kept, ints)),
        static_cast<int32_t*>(add(planes * most.kept, ints))};
  };
  const kernels::planning::PlanArrays arrays{
      .by_query = add_lists(program.query_blocks()),
      .by_key = add_lists(program.key_blocks()),
      .bits = static_cast<uint64_t*>(add(planes * most.partial * kPatternWords, longs)),
      .entry_room = planes * most.kept,
      .pattern_room = planes * most.partial};

  const Tensor flags = at::empty({kernels::planning::kFlags * program.cells()}, ints);
  launch.kernels().planning->mark(program, flags.mutable_data_ptr<int32_t>(), launch.stream());
  flags.cumsum_(0, at::kInt);
  launch.kernels().planning->list(program, flags.const_data_ptr<int32_t>(), arrays,
                                  launch.stream());
  plan.push_back(at::empty({0}, longs));  // Only the CPU kernel has a packed plan.
  MaskPlan::append_facts(plan, rule, queries, keys, rule.band(queries, keys));
  return plan;
}

Tensor array_on_device(const MaskRule& rule, int64_t queries, int64_t keys, c10::Device device) {
  const KernelLaunch launch(Path::GpuKernel, device, {Family::planning});
  const int64_t rows = rule.same_for_all_queries ? 1 : queries;
  const Tensor keep =
      at::empty({rule.batch, rule.heads, rows,
                 kernels::round_up<int64_t>(keys, kernels::planning::kKeysPerStore)},
                at::device(device).dtype(at::kBool));
  launch.kernels().planning->expand(program_of(rule, queries, keys, device), rows,
                                    static_cast<uint8_t*>(keep.mutable_data_ptr()),
                                    launch.stream());
  return keep.narrow(3, 0, keys);
}

}  // namespace hearth::detail
