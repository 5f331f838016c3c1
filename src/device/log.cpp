// Built without LibTorch's include path, which may hold another fmt than spdlog's.
#include <hearth/device/log.hpp>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

#include <array>
#include <cstdlib>
#include <mutex>

#include "device/text.hpp"

namespace hearth {
namespace {

constexpr std::array kSpdlogLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                   spdlog::level::err, spdlog::level::off};

spdlog::level::level_enum to_spdlog(LogLevel level) {
  return kSpdlogLevels.at(static_cast<size_t>(level));
}

struct Log {
  Log() {
    logger.set_pattern("[%n] %^%l%$: %v");
    logger.set_level(spdlog::level::trace);
    const char* name = std::getenv("HEARTH_LOG_LEVEL");
    level = detail::find_log_level(name != nullptr ? name : "").value_or(LogLevel::Info);
  }

  spdlog::logger logger{"hearth", std::make_shared<spdlog::sinks::stderr_color_sink_mt>()};
  std::atomic<LogLevel> level;
  std::atomic<int> rank = 0;
  std::recursive_mutex mutex;  // A sink may call into Hearth, which may log.
  LogSink sink;
};

Log& the_log() {
  static auto* const log = new Log;  // Never destroyed: static objects may log as they go.
  return *log;
}

}  // namespace

std::string_view to_string(LogLevel level) {
  constexpr std::array kNames{"debug", "info", "warning", "error", "off"};
  return kNames.at(static_cast<size_t>(level));
}

void set_log_level(LogLevel level) { the_log().level = level; }

LogLevel log_level() { return the_log().level; }

void set_log_sink(LogSink sink) {
  const std::scoped_lock lock(the_log().mutex);
  the_log().sink = std::move(sink);
}

void detail::set_log_rank(int rank) { the_log().rank = rank; }

void detail::log(LogLevel level, std::string_view message) {
  Log& log = the_log();
  if (level < log.level || (log.rank > 0 && log.level == LogLevel::Info && level == LogLevel::Info))
    return;
  const std::string named = "rank " + std::to_string(log.rank) + ": " + std::string(message);
  if (log.rank > 0) message = named;
  const std::scoped_lock lock(log.mutex);
  if (log.sink) {
    log.sink(level, message);
  } else {
    log.logger.log(to_spdlog(level), spdlog::string_view_t(message.data(), message.size()));
  }
}

}  // namespace hearth
