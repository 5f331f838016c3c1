// OHLCV rows from a delimited text file.
#pragma once

#include <hearth/data/market_files.hpp>

#include "data/table.hpp"
#include "data/times.hpp"

namespace hearth::data::detail {

struct TableBar {
  Moment time;
  std::array<double, 4> prices = {};  ///< Open, high, low and close.
  std::optional<double> volume = {};
  std::string_view symbol = {};  ///< Empty where the table names none. Valid until the next bar.
};

class BarTable {
 public:
  /// Finds the table and its columns, or throws.
  BarTable(const std::filesystem::path& file, const MarketOptions& options);
  BarTable(const BarTable&) = delete;
  BarTable& operator=(const BarTable&) = delete;
  ~BarTable() = default;

  static const std::vector<Role>& roles();

  /// Empty at the end.
  std::optional<TableBar> next();

  /// Rows so far that lack a price, or have a spreadsheet's error for a date.
  [[nodiscard]] int64_t skipped() const { return skipped_; }
  void account(ReadReport& report);

 private:
  void claim_by_place();
  void claim_by_name();
  size_t claim_unnamed_date();
  void claim_volume();
  void claim_symbol();
  [[nodiscard]] DateOrder settle_order() const;

  [[nodiscard]] bool any_price(bool (*test)(std::string_view)) const;
  void read_row_without_time();
  void check_row_is_whole() const;
  [[nodiscard]] Moment with_clock(Moment date);

  TextFile file_;
  Table table_;
  DateOrder order_;
  size_t date_ = 0;
  std::optional<size_t> clock_;
  std::array<size_t, 4> prices_ = {};
  std::optional<size_t> volume_;
  std::optional<size_t> symbol_;
  std::string ticker_;  // from a header row of its own
  int64_t bars_ = 0;
  int64_t skipped_ = 0;
  bool used_clock_ = false;
  bool ended_empty_ = true;  // the last bar's row
};

}  // namespace hearth::data::detail
