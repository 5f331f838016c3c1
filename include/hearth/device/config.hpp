#pragma once

#include <c10/core/Device.h>
#include <hearth/detail/export.hpp>
#include <hearth/device/log.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace hearth {

/// The type that autocast computes in. None of them changes the type of the weights.
enum class Precision : std::uint8_t {
  Auto,  ///< Hearth chooses by what the device computes natively.
  FP32,  ///< Autocast is off.
  FP16,  ///< Autocast uses float16, whose narrow range needs loss scaling.
  BF16   ///< Autocast uses bfloat16, which needs no loss scaling.
};

/// Returns "auto", "fp32", "fp16" or "bf16".
HEARTH_API std::string_view to_string(Precision precision);

/// The inverse of `to_string`, in any letter case. Throws for other text.
HEARTH_API Precision parse_precision(std::string_view text);

/// A device by name ("auto", "cpu", "cuda:1", "rocm", "mps") or as LibTorch has it.
struct DeviceRequest {
  /// Leaves the choice to HEARTH_DEVICE, or else to Hearth.
  DeviceRequest() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  /// Takes a name. It is checked only when the settings are decided.
  DeviceRequest(const char* text) : name(text) {}
  /// Takes a name, such as one from the command line.
  DeviceRequest(std::string text) : name(std::move(text)) {}
  /// Asks for this device, with its index if it has one.
  DeviceRequest(c10::Device device) : name(device.str()) {}
  /// Asks for a device of this type, and leaves the index to Hearth.
  DeviceRequest(c10::DeviceType type) : DeviceRequest(c10::Device(type)) {}
  // NOLINTEND(google-explicit-constructor)

  std::string name = "auto";  ///< It is "auto", "cpu", "cuda", "cuda:N", "rocm", "rocm:N" or "mps".
};

/// What to ask of the hardware. A field left unset or Auto takes the environment variable HEARTH_
/// plus its name in capitals, and without that Hearth decides.
struct HardwareConfig {
  /// By default Hearth takes the GPU with the most memory, a discrete one first, or else the CPU.
  /// The ranks of a host take its GPUs in turn.
  DeviceRequest device = {};
  /// By default a GPU uses bf16 or else fp16 if it has them natively. A CPU uses bf16 if it has
  /// AMX.
  Precision precision = Precision::Auto;
  /// The share of the device's memory that tensors may take, above 0 and up to 1.
  std::optional<double> memory_fraction = {};
  /// The threads within an op. By default there is one for each physical core that this process can
  /// keep busy.
  std::optional<int> threads = {};
  /// The threads that run ops side by side. By default LibTorch's number stays.
  std::optional<int> interop_threads = {};
  /// Whether float32 products may round their inputs to TF32. By default they do on a GPU that has
  /// it, unless `precision` is FP32.
  std::optional<bool> tf32 = {};
  /// Whether cuDNN, or MIOpen on ROCm, times its algorithms for each new shape. It cannot be on
  /// together with `deterministic`.
  std::optional<bool> cudnn_benchmark = {};
  /// Whether LibTorch may use oneDNN on the CPU. By default its switch stays as it is.
  std::optional<bool> onednn = {};
  /// Whether LibTorch may use its own FlashAttention kernels. By default its switch stays as it is.
  std::optional<bool> flash_attention = {};
  /// Whether 4-D and 5-D weights and data get the channels-last layout. By default they don't.
  std::optional<bool> channels_last = {};
  /// Whether LibTorch must use deterministic algorithms. By default its switch stays as it is.
  std::optional<bool> deterministic = {};
  /// Whether ops that MPS lacks run on the CPU. LibTorch fixes this as it loads, from
  /// PYTORCH_ENABLE_MPS_FALLBACK, so a request that differs is an error.
  std::optional<bool> mps_fallback = {};
  std::optional<LogLevel> log_level = {};  ///< The manager passes this to `set_log_level`.
  /// Whether the CPU's allocator keeps large freed blocks for reuse, as a GPU's always does.
  std::optional<bool> memory_efficient = {};
  /// Whether `prepare_model` makes `Checkpointable` modules recompute their activations.
  std::optional<bool> gradient_checkpointing = {};
};

}  // namespace hearth
