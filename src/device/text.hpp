// Small conversions between settings and text.
#pragma once

#include <hearth/device/log.hpp>

#include <cctype>
#include <cstdint>
#include <locale>
#include <optional>
#include <sstream>
#include <string>

namespace hearth::detail {

inline std::string lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

/// The number that is the whole of `text`, whatever the program's locale.
template <class T>
std::optional<T> to_number(const std::string& text) {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  T value{};
  if (!(stream >> value) || !(stream >> std::ws).eof()) return std::nullopt;
  return value;
}

inline std::optional<LogLevel> find_log_level(std::string_view text) {
  const std::string name = lower(text);
  for (const LogLevel level :
       {LogLevel::Debug, LogLevel::Info, LogLevel::Warning, LogLevel::Error, LogLevel::Off}) {
    if (name == to_string(level)) return level;
  }
  return name == "warn" ? std::optional(LogLevel::Warning) : std::nullopt;
}

/// Such as "1.5 GiB".
HEARTH_API std::string format_bytes(uint64_t bytes);

/// Such as "0000:3b:00.0", as Linux names a card.
std::string format_pci_address(unsigned domain, unsigned bus, unsigned device);

}  // namespace hearth::detail
