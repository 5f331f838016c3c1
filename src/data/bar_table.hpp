#pragma once

#include <hearth/data/dbn.hpp>
#include <hearth/data/market_files.hpp>

namespace hearth::data::detail {

struct BarTable {
  std::vector<Bar> bars;  ///< In the order of time. `instrument` is a place in `symbols`.
  std::vector<std::string> symbols;
  int64_t skipped = 0;
};

/// Reads OHLCV rows from a delimited text file.
BarTable read_bar_table(const std::filesystem::path& file, const MarketOptions& options);

}  // namespace hearth::data::detail
