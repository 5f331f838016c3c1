#include "data/bar_collection.hpp"

#include <c10/util/flat_hash_map.h>
#include <fmt/format.h>

#include <regex>
#include <span>

#include "data/bar_table.hpp"
#include "data/numbers.hpp"
#include "data/reading.hpp"

namespace hearth::data::detail {
namespace {

namespace fs = std::filesystem;
using c10::str;

constexpr const char* kSymbolOptions = "--symbol-name, --symbol-pattern or --columns symbol=NAME";

/// A pipe cannot be looked into first, so its name has to tell.
bool is_dbn(const fs::path& file) {
  std::error_code error;
  if (!is_regular_file(file, error))
    return extension_of(file) == "dbn" ||
           (extension_of(file).empty() && file.extension() == ".zst");
  std::string start(4, ' ');
  ByteStream(file).read(start.data(), start.size());
  return start.starts_with("DBN") && start[3] < ' ';
}

std::string symbol_in_name(const fs::path& file, const std::string& pattern) {
  std::string stem = unpacked_name(file).stem().string();
  if (pattern.empty()) return stem;
  std::smatch match;
  try {
    std::regex_search(stem, match, std::regex(pattern));
  } catch (const std::regex_error& error) {
    TORCH_CHECK(false, "the symbol pattern ", excerpt(pattern),
                " is no regular expression: ", error.what());
  }
  std::string symbol = match.str(match.size() > 1 ? 1 : 0);
  TORCH_CHECK(!symbol.empty(), file.string(), ": the symbol pattern ", excerpt(pattern),
              " finds nothing in ", excerpt(stem));
  return symbol;
}

/// A volume that only one of them has is no difference.
bool agree(const HeldBar& a, const HeldBar& b) {
  return std::tie(a.open, a.high, a.low, a.close) == std::tie(b.open, b.high, b.low, b.close) &&
         (a.volume == b.volume || !a.has_volume() || !b.has_volume());
}

std::string values_of(const HeldBar& bar) {
  return fmt::format("{}, {}, {}, {}{}", bar.open, bar.high, bar.low, bar.close,
                     bar.has_volume() ? fmt::format(", {}", bar.volume) : "");
}

}  // namespace

BarCollection::BarCollection(const fs::path& path, const MarketOptions& options, bool hold_dbn,
                             const DbnSink& sink)
    : hold_dbn_(hold_dbn) {
  check_roles(options.columns, BarTable::roles());
  const int symbol_options = int{!options.symbol.empty()} + int{!options.symbol_pattern.empty()} +
                             int{options.columns.contains("symbol")};
  TORCH_CHECK(symbol_options <= 1, "give only one of ", kSymbolOptions);
  if (std::error_code error; is_directory(path, error)) {
    read_folder(path, options, sink);
  } else if (is_dbn(path)) {
    read_dbn(path, sink);
  } else {
    read_table(path, options, /*may_be_prose=*/false);
  }
  needs_dbn_held =
      std::ranges::any_of(symbols, [&](auto& entry) { return has_unheld_overlap(entry.second); });
  if (needs_dbn_held) return;
  for (auto& [symbol, series] : symbols) merge(symbol, series.bars);
  check_repeats();
  warn_of_parts();
  const auto warn = [&](int64_t count, const char* what) {
    if (count > 0) report.warnings.push_back(str(count, what));
  };
  int64_t without_volume = 0;
  for (const auto& entry : symbols)
    without_volume += std::ranges::count(entry.second.bars, false, &HeldBar::has_volume);
  warn(skipped_rows, " row(s) lack a price or a time, and are skipped");
  warn(duplicate_bars, " bar(s) equal another one, and count once");
  warn(without_volume,
       " bar(s) are missing their volume, which counts as 0; --columns volume=NAME names its "
       "column");
}

void BarCollection::read_folder(const fs::path& folder, const MarketOptions& options,
                                const DbnSink& sink) {
  for (const fs::path& file : entries_of(folder)) {
    const std::string kind = extension_of(file);
    const bool is_packed = unpacked_name(file) != file.filename();
    const bool known = kind == "csv" || kind == "tsv" || kind == "txt" || kind == "dbn" ||
                       file.extension() == ".zst";
    std::error_code error;
    // Trades do not merge, so they would count twice.
    const bool has_twin = kind == "dbn" && is_packed && exists(folder / unpacked_name(file), error);
    if (!known || has_twin || file.filename().string().starts_with('.') ||
        is_directory(file, error)) {
      report.ignored_files.push_back(file.filename().string());
    } else if (is_dbn(file)) {
      read_dbn(file, sink);
    } else {
      read_table(file, options, /*may_be_prose=*/kind == "txt");
    }
  }
  TORCH_CHECK(!files_.empty(), folder.string(),
              ": the folder has no .csv, .tsv, .txt or .dbn file of bars",
              report.warnings.empty() ? "" : ". " + report.warnings[0]);
}

void BarCollection::add(SymbolBars& series, const HeldBar& bar, bool hold) {
  if (series.spans.empty() || series.spans.back().file != bar.file)
    series.spans.push_back({bar.file, bar.time, bar.time});
  SymbolBars::Span& span = series.spans.back();
  span.first = std::min(span.first, bar.time);
  span.last = std::max(span.last, bar.time);
  ++files_.back().bars;
  if (hold) series.bars.push_back(bar);
}

void BarCollection::read_dbn(const fs::path& file, const DbnSink& sink) {
  DbnReader reader(file);
  const auto index = static_cast<uint32_t>(files_.size());
  files_.push_back({.path = file, .is_dbn = true});
  // An instrument's symbol is looked up once a day, since that is how often it can change.
  ska::flat_hash_map<uint32_t, std::pair<int64_t, SymbolBars*>> known;
  const auto series_of = [&](uint32_t instrument, int64_t time) -> SymbolBars& {
    auto& [day, series] = known[instrument];
    if (series == nullptr || day != time / kDay) {
      day = time / kDay;
      series = &symbols[reader.symbol(instrument, time)];
    }
    return *series;
  };
  int64_t others = 0;
  for (DbnRecords records; reader.read(records);) {
    for (const Bar& b : records.bars) {
      add(series_of(b.instrument, b.time),
          {b.time, b.open, b.high, b.low, b.close, b.volume, 0, index}, hold_dbn_);
    }
    for (const Trade& trade : records.trades) series_of(trade.instrument, trade.received);
    skipped_rows += records.skipped;
    others += records.others;
    sink(records);
  }
  if (others > 0)
    report.warnings.push_back(
        str(file.string(), ": ", others, " record(s) are neither bars nor trades"));
}

void BarCollection::read_table(const fs::path& file, const MarketOptions& options,
                               bool may_be_prose) {
  std::unique_ptr<BarTable> table;
  std::optional<TableBar> bar;
  try {
    table = std::make_unique<BarTable>(file, options);
    bar = table->next();
  } catch (const c10::Error& error) {
    if (!may_be_prose) throw;
    report.ignored_files.push_back(file.filename().string());
    report.warnings.push_back(error.msg());
    return;
  }
  const auto index = static_cast<uint32_t>(files_.size());
  files_.push_back({file});
  const std::string own =
      options.symbol.empty() ? symbol_in_name(file, options.symbol_pattern) : options.symbol;
  const bool is_settled = !options.symbol.empty() || !options.symbol_pattern.empty();
  std::map<SymbolBars*, size_t> starts;  // where this file's bars begin in each series
  auto series = symbols.end();
  for (; bar; bar = table->next()) {
    const std::string_view symbol = is_settled || bar->symbol.empty() ? own : bar->symbol;
    if (series == symbols.end() || series->first != symbol) {
      series = symbols.try_emplace(std::string(symbol)).first;
      starts.try_emplace(&series->second, series->second.bars.size());
    }
    const auto [open, high, low, close] = bar->prices;
    add(series->second,
        {bar->time.utc(), open, high, low, close, bar->volume.value_or(NAN), bar->time.offset,
         index},
        /*hold=*/true);
  }
  for (const auto& [held, start] : starts) {  // Bars at one time keep their order in the day.
    const auto added = std::span(held->bars).subspan(start);
    if (added.front().time > added.back().time) std::ranges::reverse(added);
  }
  if (starts.empty()) report.warnings.push_back(file.string() + ": the table has no bars");
  skipped_rows += table->skipped();
  table->account(report);
}

bool BarCollection::has_unheld_overlap(const SymbolBars& series) const {
  auto spans = series.spans;
  if (hold_dbn_ ||
      std::ranges::none_of(spans, [&](auto& span) { return files_[span.file].is_dbn; }))
    return false;
  std::ranges::sort(spans, {}, &SymbolBars::Span::first);
  // A table's daily bar can be up to a day from the same one in UTC.
  return std::ranges::adjacent_find(spans, [&](auto& a, auto& b) {
           const bool in_utc = files_[a.file].is_dbn && files_[b.file].is_dbn;
           return a.last >= b.first - (in_utc ? 0 : kDay);
         }) != spans.end();
}

/// Bars at one time may differ within a file, as in the hour that a change of clocks doubles. A
/// later file can only repeat them.
void BarCollection::merge(const std::string& symbol, std::vector<HeldBar>& bars) {
  const bool daily =
      std::ranges::all_of(bars, [](auto& bar) { return bar.moment().is_midnight(); });
  const auto when = [daily](const HeldBar& bar) { return daily ? bar.moment().local : bar.time; };
  if (!std::ranges::is_sorted(bars, {}, when)) std::ranges::stable_sort(bars, {}, when);
  size_t kept = 0;
  size_t first_at_time = 0;
  for (const HeldBar bar : bars) {
    if (kept == 0 || when(bars[kept - 1]) != when(bar)) {
      bars[first_at_time = kept++] = bar;
      continue;
    }
    const HeldBar& first = bars[first_at_time];
    File& file = files_[bar.file];
    const bool same_file = bar.file == first.file;
    // In one DBN file, each publisher has bars of its own, however alike they are.
    const size_t from = !same_file ? first_at_time : file.is_dbn ? kept : kept - 1;
    const auto rivals = std::span(bars).subspan(from, kept - from);
    const auto twin = std::ranges::find_if(rivals, [&](const HeldBar& b) { return agree(b, bar); });
    if (twin != rivals.end()) {
      if (!twin->has_volume()) twin->volume = bar.volume;
      ++duplicate_bars;
      continue;
    }
    TORCH_CHECK(same_file, file.path.string(), ": the bar of ", symbol, " at ",
                format_time(bar.time), " conflicts with the one in ",
                files_[first.file].path.string(), ": ", values_of(bar), " against ",
                values_of(first), ". If the files are of different symbols, say so with ",
                kSymbolOptions);
    if (!file.is_dbn) ++file.repeats;
    bars[kept++] = bar;
  }
  bars.resize(kept);
}

/// Many repeats mean that a column with the symbol or the time of day was not understood.
void BarCollection::check_repeats() {
  for (const File& file : files_) {
    if (file.repeats == 0) continue;
    const std::string finding = str(file.path.string(), ": ", file.repeats, " of ", file.bars,
                                    " bars repeat a time with other values");
    TORCH_CHECK(file.repeats < 3 || 3 * file.repeats < file.bars, finding,
                "; name the column of symbols or of times, as in --columns symbol=NAME,time=NAME",
                report.ignored_columns.empty() ? "" : ". The unused columns are ",
                c10::Join(", ", report.ignored_columns));
    report.warnings.push_back(finding + ", and are kept");
  }
}

/// Such as ABC-2024-12 and ABC-2025-01: names that differ in digits alone, and follow in time.
void BarCollection::warn_of_parts() {
  const auto letters = [](std::string name) {
    std::erase_if(name, is_digit);
    return name;
  };
  const auto part = std::ranges::adjacent_find(symbols, [&](const auto& a, const auto& b) {
    const std::vector<HeldBar>& earlier = a.second.bars;
    const std::vector<HeldBar>& later = b.second.bars;
    return !earlier.empty() && !later.empty() && earlier.back().file != later.front().file &&
           letters(a.first) == letters(b.first) && earlier.back().time < later.front().time;
  });
  if (part == symbols.end()) return;
  report.warnings.push_back(str(part->first, " and ", std::next(part)->first,
                                " are separate symbols; if they are parts of one, say so with "
                                "--symbol-name or --symbol-pattern"));
}

}  // namespace hearth::data::detail
