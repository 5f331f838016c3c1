#include "train/metric_means.hpp"

#include <ATen/ops/stack.h>

namespace hearth::detail {
namespace {

/// Each unread tensor holds a block of the device's memory.
constexpr size_t kMostUnread = 16384;

/// Fills in each sample's number, with one copy to the host for each device and type.
void read_tensors(std::vector<MetricMeans::Sample>& samples) {
  // Autocast's `stack` refuses one half-precision type under the other.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::map<std::pair<std::string, at::ScalarType>, std::vector<MetricMeans::Sample*>> groups;
  for (MetricMeans::Sample& sample : samples) {
    if (sample.tensor.defined())
      groups[{sample.tensor.device().str(), sample.tensor.scalar_type()}].push_back(&sample);
  }
  for (const auto& [kind, group] : groups) {
    std::vector<at::Tensor> tensors;
    for (const MetricMeans::Sample* sample : group) tensors.push_back(sample->tensor);
    const at::Tensor numbers = at::stack(tensors).cpu().to(at::kDouble);
    for (size_t i = 0; i < group.size(); ++i)
      group[i]->number = numbers.const_data_ptr<double>()[i];
  }
}

}  // namespace

void MetricMeans::add(Sample sample) {
  unread_.push_back(std::move(sample));
  if (unread_.size() >= kMostUnread) read_samples();
}

void MetricMeans::read_samples() {
  read_tensors(unread_);
  for (const Sample& sample : std::exchange(unread_, {})) {
    const double value = sample.convert ? sample.convert(sample.number) : sample.number;
    Mean& mean = means_[{sample.step, sample.tag}];
    const double weight = mean.weight + sample.weight;
    const double share = sample.weight / weight;
    mean = {mean.value * (1 - share) + value * share, weight, sample.time, /*changed=*/true};
  }
}

void MetricMeans::hand_over(const std::function<bool(const MetricValue&)>& hold_back,
                            const std::function<void(const std::vector<MetricValue>&)>& take) {
  read_samples();
  std::vector<MetricValue> values;
  for (const auto& [key, mean] : means_) {
    MetricValue metric{key.first, key.second, mean.value, mean.time};
    if (mean.changed && !hold_back(metric)) values.push_back(std::move(metric));
  }
  take(values);
  for (const MetricValue& metric : values) means_.at({metric.step, metric.tag}).changed = false;
}

void MetricMeans::forget_before(int64_t step) {
  std::erase_if(
      means_, [&](const auto& entry) { return entry.first.first < step && !entry.second.changed; });
}

void MetricMeans::forget_after(int64_t step) {
  read_samples();
  std::erase_if(means_, [&](const auto& entry) { return entry.first.first > step; });
}

}  // namespace hearth::detail
