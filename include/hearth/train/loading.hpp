// Keeps the device fed.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <hearth/ops/detail/device_backend.hpp>
#include <hearth/runtime/hardware_manager.hpp>
#include <hearth/train/detail/read_ahead.hpp>
#include <hearth/train/detail/side_stream.hpp>
#include <torch/data/dataloader_options.h>

namespace hearth {

/// Returns `options` with workers for the processors that training leaves over, up to 8. Batches,
/// their order and the last one stay as they were, and so does a number of workers that is already
/// set. Each worker gets a copy of the dataset.
inline torch::data::DataLoaderOptions tune_loader(const HardwareInfo& hardware,
                                                  const Settings& settings,
                                                  torch::data::DataLoaderOptions options = {}) {
  if (options.workers() > 0) return options;
  // On a GPU one thread launches the work.
  const int busy = settings.device.value.is_cpu() ? settings.threads.value : 1;
  const int workers = std::clamp(detail::usable_cpus(hardware) - busy, 0, 8);
  return options.workers(workers).enforce_ordering(true);
}

/// Does the same for the manager's machine and settings.
inline torch::data::DataLoaderOptions tune_loader(
    const HardwareManager& hardware, const torch::data::DataLoaderOptions& options = {}) {
  return tune_loader(hardware.hardware(), hardware.settings(), options);
}

/// Loads batches on another thread, and hands them over in order, placed as by `prepare_data`. On a
/// GPU the next one is copied from pinned memory, on a side stream, while the last one computes.
///
/// An exception of the source comes out of `next`, after the batches before it. For a run that
/// repeats, the source must not draw from LibTorch's default generator. In a forked child, `next`
/// throws.
template <class Batch>
class Prefetcher {
 public:
  /// `source` gives the next batch, or nothing at the end. It runs up to `depth` batches ahead.
  /// The manager must outlive this.
  Prefetcher(const HardwareManager& hardware, std::function<std::optional<Batch>()> source,
             size_t depth = 2)
      : hardware_(hardware), loaded_(pinning(hardware.device(), std::move(source), depth), depth) {
    if (detail::has_streams(hardware.device())) side_.emplace(hardware.device());
  }

  /// Waits for the next batch and returns it. It returns no value at the end.
  std::optional<Batch> next() {
    if (!staged_) stage();
    if (side_) side_->join();
    std::optional<Batch> batch = std::exchange(staged_, std::nullopt);
    if (side_ && loaded_.ready()) stage();
    return batch;
  }

  /// What `begin` returns, for one pass of a range-based for loop.
  struct Iterator {
    /// Returns the current batch, which you may move from.
    Batch& operator*() { return *batch; }
    /// Drops the current batch, and waits for the next.
    void operator++() { batch = owner->next(); }
    /// Returns whether the source has run out.
    bool operator==(std::default_sentinel_t /*end*/) const { return !batch; }

    Prefetcher* owner;           ///< The batches come from here.
    std::optional<Batch> batch;  ///< The current batch. It has no value at the end.
  };
  /// Takes the next batch at once, so a second loop goes on where the first one stopped.
  Iterator begin() { return {this, next()}; }
  /// Returns what an iterator equals once the source has run out.
  std::default_sentinel_t end() const { return {}; }

 private:
  using Source = std::function<std::optional<Batch>()>;

  static Source pinning(c10::Device device, Source source, size_t depth) {
    TORCH_CHECK(depth >= 1, "Prefetcher: depth is 0; expected at least 1");
    if (!detail::has_streams(device)) return source;
    return [device, source = std::move(source)] {
      const c10::DeviceGuard guard(device);  // Or pinning would start a context on device 0.
      std::optional<Batch> batch = source();
      detail::Placement{.device = device, .pin_only = true}.place(batch);
      return batch;
    };
  }

  void stage() {
    const auto place = [&] { staged_ = hardware_.prepare_data(loaded_.take()); };
    side_ ? side_->run(place) : place();
  }

  const HardwareManager& hardware_;
  std::optional<detail::SideStream> side_;
  std::optional<Batch> staged_;
  detail::ReadAhead<Batch> loaded_;
};

/// Makes a `Prefetcher` for one pass over a data loader or any other range, which must outlive the
/// result:
///
///     for (auto& batch : hearth::prefetch(hw, *loader)) ...
template <class Range>
auto prefetch(const HardwareManager& hardware, Range& batches, size_t depth = 2) {
  using Batch = std::remove_cvref_t<decltype(*batches.begin())>;
  return Prefetcher<Batch>(
      hardware,
      [place = batches.begin(), end = batches.end(),
       first = true]() mutable -> std::optional<Batch> {
        if (!std::exchange(first, false)) ++place;
        if (place == end) return std::nullopt;
        return *place;
      },
      depth);
}

}  // namespace hearth
