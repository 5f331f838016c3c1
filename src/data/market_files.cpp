#include <fmt/format.h>

#include <chrono>
#include <cmath>

#include "data/bar_collection.hpp"
#include "data/reading.hpp"
#include "data/tensors.hpp"

namespace hearth::data {
namespace {

namespace fs = std::filesystem;
using detail::BarCollection;
using detail::HeldBar;
using detail::member_tensor;

class Summation {
 public:
  void add(const Bar& bar) {
    if (summary_.bars++ == 0) first_ = last_ = bar, origin_ = bar.close;
    if (bar.time < first_.time) first_ = bar;
    if (bar.time >= last_.time) last_ = bar;
    // Sums around a typical value keep the variance from cancelling.
    closes_ += bar.close - origin_;
    squares_ += (bar.close - origin_) * (bar.close - origin_);
    summary_.volume += bar.volume;
    widen(bar.time, bar.low, bar.high);
  }

  void add(const Trade& trade) {
    ++summary_.trades;
    traded_ += trade.size;
    widen(trade.time, trade.price, trade.price);
  }

  [[nodiscard]] MarketSummary result() const {
    MarketSummary summary = summary_;
    if (summary.bars == 0) {
      summary.volume = traded_;
      return summary;
    }
    const auto count = static_cast<double>(summary.bars);
    summary.first_close = first_.close;
    summary.last_close = last_.close;
    summary.mean_close = origin_ + closes_ / count;
    if (count > 1)
      summary.close_stddev =
          std::sqrt(std::max(squares_ - closes_ * closes_ / count, 0.0) / (count - 1));
    return summary;
  }

 private:
  void widen(int64_t time, double low, double high) {
    summary_.first_time = std::min(summary_.first_time.value_or(time), time);
    summary_.last_time = std::max(summary_.last_time.value_or(time), time);
    summary_.low = std::min(summary_.low.value_or(low), low);
    summary_.high = std::max(summary_.high.value_or(high), high);
  }

  MarketSummary summary_;
  Bar first_;
  Bar last_;
  double origin_ = 0;
  double closes_ = 0;
  double squares_ = 0;
  double traded_ = 0;
};

BarSeries to_series(const std::string& symbol, std::vector<HeldBar> bars) {
  BarSeries series{symbol,
                   member_tensor(bars, &HeldBar::time),
                   member_tensor(bars, &HeldBar::open),
                   member_tensor(bars, &HeldBar::high),
                   member_tensor(bars, &HeldBar::low),
                   member_tensor(bars, &HeldBar::close),
                   member_tensor(bars, &HeldBar::volume).nan_to_num_(0),
                   at::empty({std::ssize(bars)}, at::kLong),
                   std::ranges::count(bars, false, &HeldBar::has_volume)};
  std::ranges::transform(bars, series.date.mutable_data_ptr<int64_t>(),
                         [](const HeldBar& bar) { return bar.moment().date(); });
  return series;
}

/// Empty if DBN files are not held, and turn out to need merging.
std::optional<MarketSummary> summarize(const fs::path& path, const MarketOptions& options,
                                       bool hold_dbn) {
  Summation sums;
  const BarCollection all(path, options, hold_dbn, [&](const DbnRecords& records) {
    for (const Trade& trade : records.trades) sums.add(trade);
    if (hold_dbn) return;
    for (const Bar& bar : records.bars) sums.add(bar);
  });
  if (all.needs_dbn_held) return std::nullopt;
  for (const auto& entry : all.symbols) {
    for (const HeldBar& bar : entry.second.bars)
      sums.add(
          Bar{bar.time, bar.open, bar.high, bar.low, bar.close, bar.has_volume() ? bar.volume : 0});
  }
  MarketSummary summary = sums.result();
  for (const auto& [symbol, held] : all.symbols) {
    summary.symbols.push_back(symbol);
    summary.series += held.spans.empty() ? 0 : 1;
    summary.missing_volumes += std::ranges::count(held.bars, false, &HeldBar::has_volume);
  }
  summary.skipped_rows = all.skipped_rows;
  summary.duplicate_bars = all.duplicate_bars;
  summary.report = all.report;
  return summary;
}

}  // namespace

MarketData read_bars(const fs::path& path, const MarketOptions& options) {
  return detail::within_memory(path, [&] {
    int64_t trades = 0;
    BarCollection all(path, options, /*hold_dbn=*/true,
                      [&](const DbnRecords& records) { trades += std::ssize(records.trades); });
    MarketData data{{}, all.skipped_rows, all.duplicate_bars, all.report};
    if (trades > 0)
      data.report.warnings.push_back(
          fmt::format("{} trade(s) are not bars, and are left out", trades));
    for (auto& [symbol, held] : all.symbols) {
      if (!held.bars.empty()) data.series.push_back(to_series(symbol, std::move(held.bars)));
    }
    return data;
  });
}

MarketSummary summarize_market_data(const fs::path& path, const MarketOptions& options) {
  return detail::within_memory(path, [&] {
    const auto streamed = summarize(path, options, /*hold_dbn=*/false);
    return streamed ? *streamed : summarize(path, options, /*hold_dbn=*/true).value();
  });
}

std::string format_time(int64_t nanoseconds) {
  namespace chrono = std::chrono;
  const chrono::sys_time<chrono::nanoseconds> moment{chrono::nanoseconds(nanoseconds)};
  const chrono::year_month_day date(chrono::floor<chrono::days>(moment));
  const chrono::hh_mm_ss clock(
      chrono::nanoseconds((nanoseconds % detail::kDay + detail::kDay) % detail::kDay));
  std::string text = fmt::format(
      "{:04}-{:02}-{:02}T{:02}:{:02}:{:02}.{:09}", static_cast<int>(date.year()),
      static_cast<unsigned>(date.month()), static_cast<unsigned>(date.day()), clock.hours().count(),
      clock.minutes().count(), clock.seconds().count(), clock.subseconds().count());
  while (text.ends_with("000")) text.resize(text.size() - 3);
  if (text.ends_with('.')) text.pop_back();
  return text + 'Z';
}

}  // namespace hearth::data
