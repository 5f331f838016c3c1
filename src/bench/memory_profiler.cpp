#include <fmt/format.h>
#include <hearth/bench/memory_profiler.hpp>
#include <hearth/bench/statistical_sampler.hpp>

#include "device/text.hpp"

namespace hearth {
namespace {

MemoryRecord starting_at(uint64_t bytes, std::string label = {}) {
  return {std::move(label), bytes, bytes, bytes};
}

}  // namespace

MemoryProfiler::MemoryProfiler(const HardwareManager& hardware) : hardware_(hardware) {
  hardware.reset_peak_memory();
  open_.assign(2, starting_at(look()));
}

/// Brings all open records up to now, and starts the device's peak afresh.
uint64_t MemoryProfiler::look() {
  const MemoryStats now = hardware_.memory_stats();
  hardware_.reset_peak_memory();
  peak_ = std::max(peak_, now.peak);
  for (MemoryRecord& record : open_) {
    record.after = now.allocated;
    record.peak = std::max(record.peak, now.peak);
  }
  return now.allocated;
}

void MemoryProfiler::snapshot(std::string label) {
  const MemoryRecord next = starting_at(look());
  records_.emplace_back(std::exchange(open_[0], next)).label = std::move(label);
}

void MemoryProfiler::end_step() {
  const MemoryRecord next = starting_at(look());
  steps_.push_back(std::exchange(open_[1], next));
}

MemoryProfiler::Scope MemoryProfiler::scope(std::string label) {
  const uint64_t now = look();
  open_.push_back(starting_at(now, std::move(label)));
  return Scope(*this);
}

void MemoryProfiler::close_scope() {
  look();
  records_.push_back(std::move(open_.back()));
  open_.pop_back();
}

uint64_t MemoryProfiler::peak() const { return std::max(peak_, hardware_.memory_stats().peak); }

double MemoryProfiler::growth_per_step() const {
  if (steps_.size() < 4) return 0;
  const size_t apart = steps_.size() / 2;
  std::vector<double> slopes;
  for (size_t i = 0; i + apart < steps_.size(); ++i) {
    const double rise =
        static_cast<double>(steps_[i + apart].after) - static_cast<double>(steps_[i].after);
    slopes.push_back(rise / static_cast<double>(apart));
  }
  return Statistics(slopes).median;
}

std::string MemoryProfiler::report() const {
  using detail::format_bytes;
  std::string out;
  const auto row = [&](const std::string& a, const std::string& b, const std::string& c,
                       const std::string& label) {
    out += fmt::format("{:>11}{:>11}{:>11}  {}\n", a, b, c, label);
  };
  if (!records_.empty()) row("before", "after", "peak", "");
  for (const MemoryRecord& r : records_) {
    row(format_bytes(r.before), format_bytes(r.after), format_bytes(r.peak), r.label);
  }
  return out + fmt::format("Peak {}; {} bytes more with each of {} steps\n", format_bytes(peak()),
                           std::llround(growth_per_step()), steps_.size());
}

}  // namespace hearth
