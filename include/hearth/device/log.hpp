// Hearth logs to standard error through a logger of its own, and leaves the host's spdlog alone.
#pragma once

#include <hearth/detail/export.hpp>

#include <cstdint>
#include <functional>
#include <string_view>

namespace hearth {

/// How much a message matters, from least to most.
enum class LogLevel : std::uint8_t {
  Debug,    ///< The message helps to trace a problem, and is dropped by default.
  Info,     ///< The message says what Hearth found or chose.
  Warning,  ///< The run goes on, but perhaps not as you meant.
  Error,    ///< Something failed, and no exception reports it.
  Off       ///< As the level of `set_log_level`, it drops every message.
};

/// Returns "debug", "info", "warning", "error" or "off".
HEARTH_API std::string_view to_string(LogLevel level);

/// Messages below this level are dropped. It starts as HEARTH_LOG_LEVEL says, or else at Info.
HEARTH_API void set_log_level(LogLevel level);
/// Returns the level below which messages are dropped. It holds for the whole process.
HEARTH_API LogLevel log_level();

/// A function that receives each message that is not dropped. The view lasts only for the call.
using LogSink = std::function<void(LogLevel level, std::string_view message)>;

/// Sends messages to `sink`, one call at a time, or for an empty one to standard error again.
HEARTH_API void set_log_sink(LogSink sink);

namespace detail {
HEARTH_API void log(LogLevel level, std::string_view message);
/// Ranks above 0 name themselves, and drop Info unless the level is Debug.
void set_log_rank(int rank);
}  // namespace detail

}  // namespace hearth
