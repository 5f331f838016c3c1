#pragma once

#include <hearth/device/settings.hpp>

#include <string>

namespace hearth {

/// Describes the machine, the settings and their reasons, for people to read.
HEARTH_API std::string hardware_report(const HardwareInfo& hardware, const Settings& settings);

/// Returns what `hardware_report` says as one line of JSON, as `hearth info --json` prints it.
HEARTH_API std::string hardware_report_json(const HardwareInfo& hardware, const Settings& settings);

/// Logs this machine and the default settings for it. Changes nothing.
HEARTH_API void log_hardware_info();

}  // namespace hearth
