#include <ATen/ops/ones.h>
#include <hearth/device/log.hpp>
#include <hearth/train/metrics.hpp>

#include <array>
#include <chrono>
#include <limits>

#include "train/metric_files.hpp"
#include "train/metric_means.hpp"
#include "train/state_part.hpp"
#include "train/step_events.hpp"

namespace hearth {
namespace {

using detail::StepEvents;
using Sample = detail::MetricMeans::Sample;

constexpr const char* kLossTag = "train/loss";
constexpr const char* kGradNormTag = "train/grad_norm";
constexpr const char* kLossScaleTag = "train/loss_scale";
constexpr const char* kSkippedTag = "train/skipped";
constexpr const char* kRateTag = "train/learning_rate";

/// Of a parameter group.
std::string rate_tag(size_t group) {
  return group == 0 ? kRateTag : c10::str(kRateTag, '/', group);
}

bool is_written_by_step(const std::string& tag) {
  constexpr std::array kTags{kLossTag, kGradNormTag, kLossScaleTag, kSkippedTag, kRateTag};
  return std::ranges::count(kTags, tag) > 0 || tag.starts_with(std::string(kRateTag) + '/');
}

/// A copy, since the caller or the next step may change the tensor before it is read.
at::Tensor scalar_copy(const at::Tensor& value) { return value.detach().reshape({}).clone(); }

}  // namespace

class Metrics::State {
 public:
  State(TrainStep& step, const std::filesystem::path& folder, const MetricsOptions& options)
      : step_(step), options_(options) {
    if (const Ranks* ranks = step.ranks(); ranks != nullptr && ranks->rank() != 0) return;
    files_.emplace(std::filesystem::absolute(folder), options.tensorboard);
    StepEvents& events = StepEvents::of(step);
    hooks_ = {hook(events.call_begins, &State::begin_call),
              hook(events.call_counted, &State::count_call),
              hook(events.step_counted, &State::count_step),
              hook(events.save_begins, &State::begin_save)};
  }

  void log(const std::string& tag, const at::Tensor& tensor, double number) {
    detail::check_metric_tag(tag);
    TORCH_CHECK(!is_written_by_step(tag), "Metrics: the step writes the tag \"", tag,
                "\" itself; choose another");
    if (!is_writing()) return;
    if (StepEvents::is_recording(step_)) {
      if (std::exchange(warned_of_graph_, true)) return;
      detail::log(LogLevel::Warning, c10::str("Metrics: \"", tag,
                                              "\" is logged within a compiled step, whose replays ",
                                              "will not log it; log it after the step"));
      return;
    }
    end_means_if_loaded();
    const bool under_way = StepEvents::of(step_).in_call || step_.pending() > 0;
    means_.add({.step = step_.steps() + (under_way ? 1 : 0),
                .tag = tag,
                .tensor = tensor.defined() ? scalar_copy(tensor) : tensor,
                .number = number});
  }

  void flush() {
    if (is_writing()) write(Extent::Everything);
  }

  void flush_or_report() {
    report_failure([&] { flush(); });
  }

 private:
  using Clock = std::chrono::steady_clock;

  enum class Extent : std::uint8_t {
    /// Without the user's values of the latest step, whose means may still change, and unsynced.
    Settled,
    Everything
  };

  [[nodiscard]] bool is_writing() const { return files_ && !detail::TrialScope::is_open(); }

  template <class Argument>
  Hook hook(detail::Hooks<Argument>& hooks, void (State::*method)(const Argument&)) {
    return hooks.add([this, method](const Argument& argument) {
      if (is_writing()) (this->*method)(argument);
    });
  }

  void begin_call(const TrainStep& /*step*/) {
    end_means_if_loaded();
    train_on_from(step_.steps());
    if (step_.pending() == 0) window_.clear();
  }

  void count_call(const StepEvents::Call& call) {
    if (call.loss.defined()) window_.push_back({scalar_copy(call.loss), call.weight});
  }

  void begin_save(const TrainStep& /*step*/) { flush_or_report(); }

  void count_step(const StepResult& result) {
    const int64_t step = step_.steps();
    train_on_from(step - 1);
    trained_to_ = step;
    seen_step_ = step;
    if (window_.empty()) count_call({result.loss, 1});  // A replayed step
    for (const auto& [loss, weight] : std::exchange(window_, {}))
      means_.add({.step = step, .tag = kLossTag, .tensor = loss, .weight = weight});
    if (result.window_ended) {
      add_rates(result);
      add_tensor(kGradNormTag, result.grad_norm);
      add_tensor(kSkippedTag, result.overflow);
      if (GradScaler& scaler = step_.scaler(); scaler.is_enabled())
        add_tensor(kLossScaleTag, scaler.scale(at::ones({}, result.overflow.options())));
    }
    const std::chrono::duration<double> waited = Clock::now() - last_write_;
    if (++unwritten_steps_ >= options_.flush_steps || waited.count() >= options_.flush_seconds)
      report_failure([&] { write(Extent::Settled); });
  }

  void add_tensor(const char* tag, const at::Tensor& value) {
    if (value.defined()) means_.add({step_.steps(), tag, scalar_copy(value)});
  }

  /// A fused optimizer's options show the peak, and the schedule's share of it is on the device.
  /// The share from a user's function is in `StepEvents::rates` already.
  void add_rates(const StepResult& result) {
    at::Tensor on_device;
    std::function<double(double)> share_from = [](double share) { return share; };
    if (const detail::DeviceOptimizer* fused = detail::as_device_optimizer(step_.optimizer())) {
      const Scheduler* scheduler = step_.scheduler();
      if (scheduler != nullptr && scheduler->schedule().is_built_in()) {
        // It has moved on by now, unless the step was skipped.
        const at::Tensor position = scheduler->state_dict().at("steps");
        on_device = position - 1;
        if (result.overflow.defined()) on_device.add_(result.overflow.to(position).reshape({}));
        share_from = [scheduler](double used) {
          return scheduler->schedule()(static_cast<int64_t>(used));
        };
      } else if (scheduler == nullptr && fused->followed().defined()) {
        on_device = scalar_copy(fused->followed());
      }
    }
    const std::vector<double>& rates = StepEvents::of(step_).rates;
    for (size_t group = 0; group < rates.size(); ++group) {
      means_.add({.step = step_.steps(),
                  .tag = rate_tag(group),
                  .tensor = on_device,
                  .number = 1,
                  .convert = [share_from, rate = rates[group]](double read) {
                    return rate * share_from(read);
                  }});
    }
  }

  /// After the step count has jumped, a tag's next value replaces its old one for that step.
  void end_means_if_loaded() {
    if (std::exchange(seen_step_, step_.steps()) == step_.steps()) return;
    report_failure([&] { write(Extent::Everything); });
    means_.forget_before(std::numeric_limits<int64_t>::max());
  }

  /// Only training discards later steps. Loading an earlier checkpoint to evaluate it does not.
  void train_on_from(int64_t step) {
    if (std::exchange(trained_to_, step) == step) return;
    report_failure([&] { write(Extent::Everything); });  // So that the discarded lines have it all.
    means_.forget_after(step);
    discard_after_ = std::min(step, discard_after_.value_or(step));
    report_failure([&] { write(Extent::Settled); });
  }

  void write(Extent extent) {
    unwritten_steps_ = 0;
    last_write_ = Clock::now();
    const int64_t latest = step_.steps();
    const auto may_change = [&](const detail::MetricValue& metric) {
      return extent == Extent::Settled && metric.step >= latest && !is_written_by_step(metric.tag);
    };
    means_.hand_over(may_change, [&](const std::vector<detail::MetricValue>& values) {
      if (discard_after_) files_->discard_after(*discard_after_);
      discard_after_.reset();
      files_->add(values);
    });
    means_.forget_before(latest);
    files_->flush(/*sync=*/extent == Extent::Everything);
  }

  static void report_failure(const std::function<void()>& work) {
    try {
      work();
    } catch (const std::exception& error) {
      detail::log(LogLevel::Error, "Metrics: " + detail::message_of(error));
    }
  }

  TrainStep& step_;
  MetricsOptions options_;
  std::optional<detail::MetricFiles> files_;  // on rank 0
  detail::MetricMeans means_;
  std::vector<StepEvents::Call> window_;
  std::optional<int64_t> trained_to_;     // the step that this last saw training at
  std::optional<int64_t> discard_after_;  // until the files have taken it
  int64_t seen_step_ = step_.steps();
  int64_t unwritten_steps_ = 0;
  Clock::time_point last_write_ = Clock::now();
  bool warned_of_graph_ = false;
  std::vector<Hook> hooks_;
};

Metrics::Metrics(TrainStep& step, const std::filesystem::path& folder,
                 const MetricsOptions& options) {
  TORCH_CHECK(!folder.empty(), "Metrics: the folder's name is empty");
  TORCH_CHECK(options.flush_steps >= 1, "Metrics: flush_steps is ", options.flush_steps,
              "; expected at least 1");
  TORCH_CHECK(options.flush_seconds >= 0, "Metrics: flush_seconds is ", options.flush_seconds,
              "; expected 0 or more");
  state_ = std::make_unique<State>(step, folder, options);
}

Metrics::~Metrics() { state_->flush_or_report(); }

void Metrics::log(const std::string& tag, double value) { state_->log(tag, {}, value); }

void Metrics::log(const std::string& tag, const at::Tensor& value) {
  TORCH_CHECK(value.defined(), "Metrics: the value of \"", tag, "\" is undefined");
  TORCH_CHECK(value.numel() == 1, "Metrics: the value of \"", tag, "\" has shape ", value.sizes(),
              "; expected one element");
  TORCH_CHECK(value.layout() == at::kStrided && !value.is_complex() && !value.is_quantized() &&
                  !value.is_meta(),
              "Metrics: the value of \"", tag, "\" is a ", value.toString(),
              "; expected a dense tensor that holds a real number");
  state_->log(tag, value, 0);
}

void Metrics::flush() { state_->flush(); }

}  // namespace hearth
