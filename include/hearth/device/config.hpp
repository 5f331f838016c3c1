#pragma once

#include <c10/core/Device.h>
#include <hearth/detail/export.hpp>
#include <hearth/device/log.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace hearth {

/// The type of autocast. Weights stay in float32 under all of them.
enum class Precision : std::uint8_t { Auto, FP32, FP16, BF16 };

/// "auto", "fp32", "fp16" or "bf16".
HEARTH_API std::string_view to_string(Precision precision);

/// The inverse of `to_string`, in any letter case. Throws for other text.
HEARTH_API Precision parse_precision(std::string_view text);

/// A device by name ("auto", "cpu", "cuda:1", "rocm", "mps") or as LibTorch has it.
struct DeviceRequest {
  DeviceRequest() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  DeviceRequest(const char* text) : name(text) {}
  DeviceRequest(std::string text) : name(std::move(text)) {}
  DeviceRequest(c10::Device device) : name(device.str()) {}
  DeviceRequest(c10::DeviceType type) : DeviceRequest(c10::Device(type)) {}
  // NOLINTEND(google-explicit-constructor)

  std::string name = "auto";
};

/// What to ask of the hardware. A field left unset or Auto takes the environment variable HEARTH_
/// plus its name in capitals, and without that Hearth decides.
struct HardwareConfig {
  DeviceRequest device = {};
  Precision precision = Precision::Auto;
  /// The share of the device's memory that tensors may take, above 0 and up to 1.
  std::optional<double> memory_fraction = {};
  std::optional<int> threads = {};  ///< Within an op.
  std::optional<int> interop_threads = {};
  std::optional<bool> tf32 = {};
  std::optional<bool> cudnn_benchmark = {};  ///< MIOpen's on ROCm.
  std::optional<bool> onednn = {};
  std::optional<bool> flash_attention = {};
  std::optional<bool> channels_last = {};  ///< For 4-D and 5-D weights and data.
  std::optional<bool> deterministic = {};
  /// Whether ops that MPS lacks run on the CPU. LibTorch fixes this as it loads, from
  /// PYTORCH_ENABLE_MPS_FALLBACK, so a request that differs is an error.
  std::optional<bool> mps_fallback = {};
  std::optional<LogLevel> log_level = {};
  /// Whether the CPU's allocator keeps large freed blocks for reuse, as a GPU's always does.
  std::optional<bool> memory_efficient = {};
  /// Whether `prepare_model` makes `Checkpointable` modules recompute their activations.
  std::optional<bool> gradient_checkpointing = {};
};

}  // namespace hearth
