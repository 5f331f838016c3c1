#pragma once

#include <CLI/CLI.hpp>
#include <hearth/device/config.hpp>

namespace example {

/// Adds the flags that fill `config`. HEARTH_* variables set these and the other fields.
inline void add_hardware_flags(CLI::App& app, hearth::HardwareConfig& config) {
  app.add_option("--device", config.device.name, "auto, cpu, cuda, cuda:N, rocm or mps");
  app.add_option_function<std::string>(
      "--precision",
      [&](const std::string& text) { config.precision = hearth::parse_precision(text); },
      "auto, fp32, fp16 or bf16");
  app.add_option_function<int>(
      "--threads", [&](int count) { config.threads = count; }, "CPU threads within an op");
  app.add_option_function<double>(
      "--memory-fraction", [&](double share) { config.memory_fraction = share; },
      "The share of the device's memory that tensors may take");
  app.add_flag_callback(
      "--no-memory-reuse", [&] { config.memory_efficient = false; },
      "Give freed CPU memory straight back");
}

}  // namespace example
