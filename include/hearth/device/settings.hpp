// From a machine and a config to settings, each with its reason.
#pragma once

#include <hearth/device/config.hpp>
#include <hearth/device/hardware.hpp>

#include <string>
#include <vector>

namespace hearth {

/// One decision of `decide_settings`, and why it was made.
template <class T>
struct Setting {
  T value;                  ///< It comes from the request, or else from Hearth's own choice.
  std::string reason = {};  ///< It says for people to read where the value came from.
  /// It is false where the setting has no meaning on this device or build.
  bool applicable = true;
};

/// What Hearth decided for each request. `HardwareConfig` describes the fields of the same names.
struct Settings {
  Setting<c10::Device> device{c10::kCPU};         ///< Models and data go here.
  Setting<Precision> precision{Precision::FP32};  ///< The type of autocast, which is never Auto.
  Setting<bool> loss_scaling{false};              ///< It is on under fp16 alone.
  Setting<double> memory_fraction{1.0};           ///< It is 1 where no share was requested.
  /// The bytes that tensors may take, or 0 where Hearth sets no limit.
  Setting<uint64_t> memory_budget{0};
  Setting<int> threads{1};          ///< The threads within an op.
  Setting<int> interop_threads{1};  ///< The threads that run ops side by side.
  Setting<bool> tf32{false};        ///< Whether float32 products may round their inputs to TF32.
  Setting<bool> cudnn_benchmark{false};   ///< Whether cuDNN or MIOpen times its algorithms.
  Setting<bool> onednn{false};            ///< Whether LibTorch may use oneDNN on the CPU.
  Setting<bool> flash_attention{false};   ///< Whether LibTorch may use its FlashAttention kernels.
  Setting<bool> channels_last{false};     ///< Whether 4-D and 5-D tensors get that layout.
  Setting<bool> deterministic{false};     ///< Whether LibTorch must use deterministic algorithms.
  Setting<bool> mps_fallback{false};      ///< Whether ops that MPS lacks run on the CPU.
  Setting<bool> memory_efficient{false};  ///< Whether the CPU's allocator reuses large blocks.
  /// Whether `prepare_model` makes `Checkpointable` modules recompute their activations.
  Setting<bool> gradient_checkpointing{false};
  std::vector<std::string> warnings = {};  ///< Requests that don't apply, or that will be slow.
};

/// Chooses the settings for a machine, and applies none of them. It is a pure function, so it also
/// answers for machines that are only described. Throws where an explicit request, or a HEARTH_*
/// variable in `hardware.environment`, is invalid or cannot be met.
HEARTH_API Settings decide_settings(const HardwareInfo& hardware,
                                    const HardwareConfig& config = {});

/// Returns the device that a default `HardwareManager` would use. Changes nothing.
HEARTH_API c10::Device auto_device();

namespace detail {

inline bool is_native(Precision precision, NativePrecisions native) {
  return precision == Precision::FP16 ? native.fp16 : precision != Precision::BF16 || native.bf16;
}

/// The hardware threads that this process can keep busy: its share of the affinity and the quota.
HEARTH_API int usable_cpus(const HardwareInfo& hardware);

}  // namespace detail
}  // namespace hearth
