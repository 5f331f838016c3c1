#include <c10/util/flat_hash_map.h>
#include <fmt/format.h>

#include <chrono>
#include <cmath>
#include <map>

#include "data/bar_table.hpp"
#include "data/byte_stream.hpp"
#include "data/tensors.hpp"
#include "data/text_file.hpp"
#include "data/times.hpp"

namespace hearth::data {
namespace {

namespace fs = std::filesystem;

using SymbolOf = std::function<std::string(uint32_t instrument, int64_t time)>;

/// A pipe cannot be looked into first, so its name has to tell.
bool is_dbn(const fs::path& file) {
  std::error_code error;
  if (!fs::is_regular_file(file, error))
    return file.extension() == ".dbn" || file.extension() == ".zst";
  std::string start(4, ' ');
  std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start));
  return (start.starts_with("DBN") && start[3] < ' ') || detail::ByteStream::is_compressed(start);
}

std::vector<fs::path> files_at(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return {path};
  std::vector<fs::path> files;
  for (const fs::path& file : fs::directory_iterator(path, error)) {
    const std::string kind = detail::normalized(file.extension().string());
    const bool known = kind == "csv" || kind == "tsv" || kind == "dbn" || kind == "zst";
    const bool unpacked = kind == "zst" && fs::exists(fs::path(file).replace_extension(), error) &&
                          file.stem().extension() == ".dbn";
    if (known && !unpacked && !file.filename().string().starts_with('.')) files.push_back(file);
  }
  TORCH_CHECK(!files.empty(), path.string(), ": ",
              error ? error.message() : "the folder has no .csv, .tsv, .dbn or .zst file");
  std::ranges::sort(files);
  return files;
}

/// Finds an instrument's entry once a day, since that is how often its symbol can change.
template <class Entry>
class BySymbol {
 public:
  Entry& operator()(uint32_t instrument, int64_t time, const SymbolOf& symbol_of) {
    auto& [day, entry] = known_[instrument];
    if (entry == nullptr || day != time / detail::kDay) {
      day = time / detail::kDay;
      entry = &entries[symbol_of(instrument, time)];
    }
    return *entry;
  }

  /// Numbers mean other instruments in the next file.
  void start_file() { known_.clear(); }

  std::map<std::string, Entry> entries;

 private:
  ska::flat_hash_map<uint32_t, std::pair<int64_t, Entry*>> known_;
};

/// Calls `take(records, symbol_of)` on all of a file, a stretch at a time.
template <class F>
void read_file(const fs::path& file, const MarketOptions& options, const F& take) {
  DbnRecords records;
  if (is_dbn(file)) {
    DbnReader reader(file);
    const SymbolOf symbol_of = [&](uint32_t id, int64_t time) { return reader.symbol(id, time); };
    while (reader.read(records)) take(records, symbol_of);
    return;
  }
  detail::BarTable table = detail::read_bar_table(file, options);
  take(DbnRecords{std::move(table.bars), {}, table.skipped},
       SymbolOf([&](uint32_t id, int64_t /*time*/) { return table.symbols[id]; }));
}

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

template <class T>
at::Tensor column(const std::vector<Bar>& bars, T Bar::* field) {
  std::vector<T> values(bars.size());
  std::ranges::transform(bars, values.begin(), field);
  return detail::to_tensor(values);
}

}  // namespace

MarketData read_bars(const fs::path& path, const MarketOptions& options) {
  MarketData data;
  BySymbol<std::vector<Bar>> found;
  for (const fs::path& file : files_at(path)) {
    found.start_file();
    read_file(file, options, [&](const DbnRecords& records, const SymbolOf& symbol_of) {
      for (const Bar& bar : records.bars) found(bar.instrument, bar.time, symbol_of).push_back(bar);
      data.skipped_rows += records.skipped;
    });
  }
  for (auto& [symbol, held] : found.entries) {
    std::vector<Bar> bars = std::move(held);
    std::ranges::stable_sort(bars, {}, &Bar::time);
    data.series.push_back({symbol, column(bars, &Bar::time), column(bars, &Bar::open),
                           column(bars, &Bar::high), column(bars, &Bar::low),
                           column(bars, &Bar::close), column(bars, &Bar::volume)});
  }
  return data;
}

MarketSummary summarize_market_data(const fs::path& path, const MarketOptions& options) {
  Summation sums;
  BySymbol<bool> seen;
  int64_t skipped = 0;
  for (const fs::path& file : files_at(path)) {
    seen.start_file();
    read_file(file, options, [&](const DbnRecords& records, const SymbolOf& symbol_of) {
      for (const Bar& bar : records.bars) {
        sums.add(bar);
        seen(bar.instrument, bar.time, symbol_of) = true;
      }
      for (const Trade& trade : records.trades) {
        sums.add(trade);
        seen(trade.instrument, trade.received, symbol_of) = true;
      }
      skipped += records.skipped;
    });
  }
  MarketSummary summary = sums.result();
  summary.skipped_rows = skipped;
  for (const auto& entry : seen.entries) summary.symbols.push_back(entry.first);
  return summary;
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
