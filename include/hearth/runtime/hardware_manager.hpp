#pragma once

#include <hearth/device/settings.hpp>
#include <hearth/runtime/autocast.hpp>
#include <hearth/runtime/detail/placement.hpp>
#include <hearth/runtime/grad_scaler.hpp>

#include <memory>

namespace hearth {

/// Tensor memory on one device, in bytes.
struct MemoryStats {
  /// Living tensors take this much. On the CPU, only those made since the process's first manager
  /// count.
  uint64_t allocated = 0;
  uint64_t peak = 0;      ///< The most allocated since `reset_peak_memory`. On MPS: the most seen.
  uint64_t reserved = 0;  ///< Allocated, plus what the allocator keeps for reuse.
  uint64_t limit = 0;     ///< The budget, or without one the device's memory.
};

/// Probes the machine, decides the settings and applies them.
///
/// The memory budget lasts as long as the manager, and the smallest budget on a device wins.
/// Threads and LibTorch's switches are process-wide and stay. A later manager keeps what a living
/// one set explicitly, unless it is asked for something else itself.
class HEARTH_API HardwareManager {
 public:
  /// Throws, before it changes anything, if an explicit request cannot be met.
  explicit HardwareManager(const HardwareConfig& config = {});
  ~HardwareManager();
  HardwareManager(const HardwareManager&) = delete;
  HardwareManager& operator=(const HardwareManager&) = delete;

  /// Returns the machine as it was probed when the manager was made.
  [[nodiscard]] const HardwareInfo& hardware() const { return hardware_; }
  /// Returns the settings that took effect, each with its reason.
  [[nodiscard]] const Settings& settings() const { return settings_; }
  /// Returns the device that `prepare_model` and `prepare_data` move tensors to.
  [[nodiscard]] c10::Device device() const { return settings_.device.value; }
  /// Returns the precision of `autocast`, which is never `Precision::Auto`.
  [[nodiscard]] Precision precision() const { return settings_.precision.value; }

  /// Moves the model to the device, and applies channels-last and gradient checkpointing if they
  /// are set. The weights keep their type, except that float64 becomes float32 on MPS. Optimizers
  /// made earlier stay valid.
  void prepare_model(torch::nn::Module& model) const;

  /// Returns a copy of `data` with its tensors placed like the model's. It takes tensors, graphs,
  /// anything else with `to(device)`, `torch::data::Example`, and standard containers of these at
  /// any depth. Copies from pinned memory are asynchronous.
  template <class T>
  [[nodiscard]] T prepare_data(T data) const {
    placement().place(data);
    return data;
  }

  /// Runs a scope at the chosen precision: `auto scope = hw.autocast();`
  AutocastGuard autocast() const { return {device().type(), precision()}; }

  /// Backward, the optimizer's step and the zeroing of its gradients, with loss scaling under fp16.
  /// `TrainStep` adds clipping and accumulation.
  StepOutcome backward_and_step(const at::Tensor& loss, torch::optim::Optimizer& optimizer);

  /// Returns the scaler of `backward_and_step`. It is enabled under fp16 alone.
  [[nodiscard]] GradScaler& scaler() { return scaler_; }

  /// Returns how much tensor memory is in use on the manager's device.
  [[nodiscard]] MemoryStats memory_stats() const;
  /// Starts `MemoryStats::peak` afresh, from what is allocated now.
  void reset_peak_memory() const;

  /// Gives the memory that the allocator keeps for reuse back to the system.
  void clear_cache() const;

  /// Waits for all work on the device. Call it before reading a clock.
  void synchronize() const;

  /// Returns the share of recent time in which the GPU was busy, from 0 to 1. It is empty where
  /// that is unknown: on the CPU, on MPS, and without NVML, ROCm SMI or AMD SMI.
  [[nodiscard]] std::optional<double> utilization() const;

 private:
  [[nodiscard]] detail::Placement placement() const {
    return {device(), settings_.channels_last.value};
  }

  struct Lease;

  HardwareInfo hardware_;
  Settings settings_;
  GradScaler scaler_;
  std::unique_ptr<Lease> lease_;
};

/// Moves the model to `auto_device()` and returns that device. It changes nothing else.
inline c10::Device prepare_for_hardware(torch::nn::Module& model) {
  const c10::Device device = auto_device();
  detail::Placement{device}.place_model(model);
  return device;
}

}  // namespace hearth
