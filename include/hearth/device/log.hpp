// Hearth logs to standard error through a logger of its own, and leaves the host's spdlog alone.
#pragma once

#include <hearth/detail/export.hpp>

#include <cstdint>
#include <functional>
#include <string_view>

namespace hearth {

enum class LogLevel : std::uint8_t { Debug, Info, Warning, Error, Off };

/// "debug", "info", "warning", "error" or "off".
HEARTH_API std::string_view to_string(LogLevel level);

/// Messages below this level are dropped. It starts as HEARTH_LOG_LEVEL says, or else at Info.
HEARTH_API void set_log_level(LogLevel level);
HEARTH_API LogLevel log_level();

using LogSink = std::function<void(LogLevel level, std::string_view message)>;

/// Sends messages to `sink`, one call at a time, or for an empty one to standard error again.
HEARTH_API void set_log_sink(LogSink sink);

namespace detail {
HEARTH_API void log(LogLevel level, std::string_view message);
/// Ranks above 0 name themselves, and drop Info unless the level is Debug.
void set_log_rank(int rank);
}  // namespace detail

}  // namespace hearth
