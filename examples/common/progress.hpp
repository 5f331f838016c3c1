#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <iostream>
#include <string>

namespace example {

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
    const std::string bar(static_cast<size_t>(done * kWidth / total_), '=');
    std::cerr << fmt::format("{}[{:{}}] {} {}/{}  {}{}", terminal_ ? "\r" : "", bar, kWidth, unit_,
                             done, total_, status(), terminal_ ? "\033[K" : "\n");
    line_open_ = terminal_;
  }

  /// Ends the bar's line, so that other text can follow.
  void finish() {
    if (line_open_) std::cerr << '\n';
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

}  // namespace example
