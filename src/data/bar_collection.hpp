// The bars of a file or a folder, merged by symbol.
#pragma once

#include <hearth/data/dbn.hpp>
#include <hearth/data/market_files.hpp>

#include <cmath>
#include <functional>
#include <map>

#include "data/times.hpp"

namespace hearth::data::detail {

struct HeldBar {
  int64_t time;
  double open;
  double high;
  double low;
  double close;
  double volume;   ///< NaN where the file has none.
  int32_t offset;  ///< As in `Moment`.
  uint32_t file;

  [[nodiscard]] Moment moment() const { return {time + offset * kSecond, offset}; }
  [[nodiscard]] bool has_volume() const { return !std::isnan(volume); }
};

struct SymbolBars {
  /// The times that one file has bars for.
  struct Span {
    uint32_t file;
    int64_t first;
    int64_t last;
  };

  std::vector<HeldBar> bars;  ///< In the order of time.
  std::vector<Span> spans;    ///< Also of bars that are not held.
};

class BarCollection {
 public:
  using DbnSink = std::function<void(const DbnRecords&)>;

  /// Reads all. Each stretch of a DBN file goes to `sink`, and its bars stay only with `hold_dbn`.
  BarCollection(const std::filesystem::path& path, const MarketOptions& options, bool hold_dbn,
                const DbnSink& sink);

  std::map<std::string, SymbolBars> symbols;
  int64_t skipped_rows = 0;
  int64_t duplicate_bars = 0;
  ReadReport report;
  /// Whether bars that are not held overlap those of another file. Nothing is merged then.
  bool needs_dbn_held = false;

 private:
  struct File {
    std::filesystem::path path;
    bool is_dbn = false;
    int64_t bars = 0;
    int64_t repeats = 0;  // bars at the time of another one, with other values
  };

  void read_folder(const std::filesystem::path& folder, const MarketOptions& options,
                   const DbnSink& sink);
  void read_dbn(const std::filesystem::path& file, const DbnSink& sink);
  void read_table(const std::filesystem::path& file, const MarketOptions& options,
                  bool may_be_prose);
  void add(SymbolBars& series, const HeldBar& bar, bool hold);
  [[nodiscard]] bool has_unheld_overlap(const SymbolBars& series) const;
  void merge(const std::string& symbol, std::vector<HeldBar>& bars);
  void check_repeats();
  void warn_of_parts();

  bool hold_dbn_;
  std::vector<File> files_;
};

}  // namespace hearth::data::detail
