#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>

namespace hearth::cli {

/// A progress bar on standard error. In a file or a pipe it writes a line every tenth of the way.
class ProgressBar {
 public:
  ProgressBar(std::string unit, int64_t total) : unit_(std::move(unit)), total_(total) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { finish(); }

  /// `status()` gives the text after the bar. It is called only when the bar is drawn.
  template <class F>
  void update(int64_t done, const F& status) {
    const auto now = std::chrono::steady_clock::now();
    const bool due = terminal_ ? now - drawn_at_ > std::chrono::milliseconds(100)
                               : done * 10 / total_ != (done - 1) * 10 / total_;
    if (!due && done < total_) return;
    drawn_at_ = now;
    std::string bar(static_cast<size_t>(done * kWidth / total_), '=');
    bar.resize(kWidth, ' ');
    std::fprintf(stderr, "%s[%s] %s %ld/%ld  %s%s", terminal_ ? "\r" : "", bar.c_str(),
                 unit_.c_str(), static_cast<long>(done), static_cast<long>(total_),
                 status().c_str(), terminal_ ? "\033[K" : "\n");
    line_open_ = terminal_;
  }

  /// Ends the bar's line, so that other text can follow.
  void finish() {
    if (line_open_) std::fputc('\n', stderr);
    line_open_ = false;
  }

 private:
  static constexpr int64_t kWidth = 20;
  std::string unit_;
  int64_t total_;
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  bool line_open_ = false;
  std::chrono::steady_clock::time_point drawn_at_;
};

/// `value` with a fixed number of decimals.
inline std::string fixed(double value, int decimals) {
  std::string text(std::snprintf(nullptr, 0, "%.*f", decimals, value), ' ');
  std::snprintf(text.data(), text.size() + 1, "%.*f", decimals, value);
  return text;
}

}  // namespace hearth::cli
