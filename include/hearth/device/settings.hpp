// From a machine and a config to settings, each with its reason.
#pragma once

#include <hearth/device/config.hpp>
#include <hearth/device/hardware.hpp>

#include <string>
#include <vector>

namespace hearth {

template <class T>
struct Setting {
  T value;
  std::string reason = {};
  bool applicable = true;  ///< False where the setting has no meaning on this device or build.
};

struct Settings {
  Setting<c10::Device> device{c10::kCPU};
  Setting<Precision> precision{Precision::FP32};  ///< Never Auto.
  Setting<bool> loss_scaling{false};
  Setting<double> memory_fraction{1.0};
  Setting<uint64_t> memory_budget{0};  ///< In bytes; 0 where Hearth sets no limit.
  Setting<int> threads{1};
  Setting<int> interop_threads{1};
  Setting<bool> tf32{false};
  Setting<bool> cudnn_benchmark{false};
  Setting<bool> onednn{false};
  Setting<bool> flash_attention{false};
  Setting<bool> channels_last{false};
  Setting<bool> deterministic{false};
  Setting<bool> mps_fallback{false};
  Setting<bool> memory_efficient{false};
  Setting<bool> gradient_checkpointing{false};
  std::vector<std::string> warnings = {};  ///< Requests that don't apply, or that will be slow.
};

/// A pure function, so it also answers for machines that are only described. Throws where an
/// explicit request, or a HEARTH_* variable in `hardware.environment`, is invalid or cannot be met.
HEARTH_API Settings decide_settings(const HardwareInfo& hardware,
                                    const HardwareConfig& config = {});

/// The device that a default `HardwareManager` would use. Changes nothing.
HEARTH_API c10::Device auto_device();

namespace detail {

inline bool is_native(Precision precision, NativePrecisions native) {
  return precision == Precision::FP16 ? native.fp16 : precision != Precision::BF16 || native.bf16;
}

/// The hardware threads that this process can keep busy: its share of the affinity and the quota.
HEARTH_API int usable_cpus(const HardwareInfo& hardware);

}  // namespace detail
}  // namespace hearth
