// A config merged with the HEARTH_* variables, remembering where each value came from.
#pragma once

#include <hearth/device/settings.hpp>

#include <map>

namespace hearth::detail {

template <class T>
struct Asked {
  std::optional<T> value;
  std::string origin;  ///< "requested", or the variable that set it.
};

struct Request {
  /// Throws for a value that is out of range, or a variable that cannot be read.
  Request(const HardwareConfig& config, const std::map<std::string, std::string>& environment);

  Asked<std::string> device;
  Asked<Precision> precision;
  Asked<double> memory_fraction;
  Asked<int> threads;
  Asked<int> interop_threads;
  Asked<bool> tf32;
  Asked<bool> cudnn_benchmark;
  Asked<bool> onednn;
  Asked<bool> flash_attention;
  Asked<bool> channels_last;
  Asked<bool> deterministic;
  Asked<bool> mps_fallback;
  Asked<LogLevel> log_level;
  Asked<bool> memory_efficient;
  Asked<bool> gradient_checkpointing;
};

/// Fills the process-wide fields that `config` leaves unset from an `earlier` manager, whose
/// settings are `in_effect`. Hearth's own choices must not undo what that one was asked for.
HEARTH_API void keep_requests(HardwareConfig& config, const HardwareConfig& earlier,
                              const Settings& in_effect);

}  // namespace hearth::detail
