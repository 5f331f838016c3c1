#include <hearth/data/dbn.hpp>
#include <hearth/data/market_files.hpp>
#include <zstd.h>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

constexpr int64_t kDay = 86'400'000'000'000;
constexpr int64_t kNewYear2024 = 19'723 * kDay;

template <class... T>
std::string bytes(T... values) {
  return (std::string(reinterpret_cast<const char*>(&values), sizeof(values)) + ...);
}

std::string padded(std::string text, size_t size) {
  text.resize(size, '\0');
  return text;
}

/// Instrument 7 is "ESH4" on the first day of 2024.
std::string head(uint8_t version) {
  const uint16_t length = version == 1 ? 22 : 71;
  std::string fixed = padded("TEST", 104);
  fixed[version == 1 ? 50 : 42] = 1;  // asked for by raw symbol
  if (version > 1) fixed.replace(45, 2, bytes(length));
  const std::string rest = fixed + bytes(1U) + padded("ESH4", length) + bytes(0U, 0U, 1U) +
                           padded("ESH4", length) + bytes(1U, 20240101U, 20240102U) +
                           padded("7", length);
  return "DBN" + bytes(version, static_cast<uint32_t>(rest.size())) + rest;
}

std::string record(uint8_t type, int64_t time, const std::string& body, uint32_t instrument = 7) {
  return bytes(static_cast<uint8_t>(4 + body.size() / 4), type, uint16_t{1}, instrument, time) +
         body;
}

std::string bar(int64_t time, int64_t close, uint32_t instrument = 7) {
  return record(0x21, time, bytes(close, close, close, close, int64_t{5}), instrument);
}

std::string compressed(const std::string& plain) {
  std::string packed(ZSTD_compressBound(plain.size()), '\0');
  packed.resize(ZSTD_compress(packed.data(), packed.size(), plain.data(), plain.size(), 1));
  return packed;
}

data::MarketSummary summary(const std::string& content) {
  return data::summarize_market_data(TempFolder().write("a.bin", content));
}

TEST(Dbn, StreamsEveryVersionPlainAndCompressed) {
  for (const uint8_t version : {1, 2, 3}) {
    const size_t length = version == 1 ? 22 : 71;
    const std::string gap = version == 1 ? "" : "\1";
    std::string first = head(version) + bar(kNewYear2024 + kDay, -250'000'000);
    first += record(0x17, 0, std::string(64, 'x'));  // a message of the system
    first += record(0x16, 0, padded(gap + padded("NQ.c.0", length) + gap + "NQH4", 160), 8);
    first += bar(kNewYear2024, INT64_MAX) + bar(kNewYear2024, 1'100'000'000, 8);
    first += record(0x00, kNewYear2024,
                    padded(bytes(int64_t{9'000'000'000}, 3U) + "TB", 40));  // with ts_out
    std::string second;
    for (int i = 1; i <= 10'000; ++i) second += bar(kNewYear2024 + i, 2'000'000'000);
    for (const std::string& content : {first + second, compressed(first) + compressed(second)}) {
      const data::MarketSummary s = summary(content);
      EXPECT_EQ(std::tie(s.bars, s.trades, s.skipped_rows, s.volume),
                std::tuple(10'002, 1, 1, 50'010));
      EXPECT_EQ(std::tie(s.first_close, s.last_close, s.low, s.high),
                std::tuple(1.1, -0.25, -0.25, 9));
      EXPECT_EQ(s.symbols, (std::vector<std::string>{"7", "ESH4", "NQH4"}));
      EXPECT_THAT(s.report.text(), HasSubstr("1 record(s) are neither bars nor trades"));
    }
  }
}

TEST(Dbn, NamesARecordAsOnItsOwnDay) {
  const auto named = [](const char* symbol, int64_t time) {
    return record(0x16, time, padded(padded("", 73) + symbol, 160), 8) + bar(time, 1, 8);
  };
  // It took place before the symbol's first day, and was received on that day.
  const std::string trade =
      record(0x00, kNewYear2024 - 1, padded(bytes(int64_t{1}, int64_t{1}, kNewYear2024), 32));
  const std::string content =
      head(3) + named("A", kNewYear2024) + named("B", kNewYear2024 + kDay) + trade;
  EXPECT_EQ(summary(content).symbols, (std::vector<std::string>{"A", "B", "ESH4"}));
}

TEST(Dbn, ReadsAFileOnceThatAFolderHoldsPackedAndUnpacked) {
  TempFolder folder;
  const std::string content = head(3) + bar(kNewYear2024, 1);
  folder.write("a.dbn", content);
  folder.write("a.dbn.zst", compressed(content));
  folder.write("b.dbn.zst", compressed(head(3) + bar(kNewYear2024 + 1, 1)));
  EXPECT_EQ(data::summarize_market_data(folder.path()).bars, 2);
}

TEST(Dbn, MergesFilesThatOverlap) {
  TempFolder folder;
  folder.write("a.dbn", head(3) + bar(kNewYear2024, 1) + bar(kNewYear2024 + 1, 2));
  folder.write("b.dbn", head(3) + bar(kNewYear2024 + 1, 2) + bar(kNewYear2024 + 2, 3));
  const data::MarketSummary s = data::summarize_market_data(folder.path());
  EXPECT_EQ(std::tie(s.bars, s.duplicate_bars, s.series, s.volume), std::tuple(3, 1, 1, 15));
  EXPECT_EQ(data::read_bars(folder.path()).series.at(0).close.numel(), 3);
  folder.write("c.dbn", head(3) + bar(kNewYear2024, 7));
  EXPECT_ERROR(data::summarize_market_data(folder.path()), "c.dbn: the bar of ESH4 at 2024-01-01");
}

TEST(Dbn, RefusesAFileThatIsCutAnywhereButBetweenRecords) {
  const std::string plain = head(2) + bar(1, 1);
  for (const std::string& whole : {plain, compressed(plain)}) {
    for (size_t size = 4; size < whole.size(); ++size) {
      if (whole == plain && size == head(2).size()) continue;
      EXPECT_ERROR(summary(whole.substr(0, size)), "cut short") << size;
    }
  }
}

TEST(Dbn, RefusesImpossibleLengths) {
  const auto changed = [](size_t at, const std::string& to) {
    return (head(3) + bar(1, 1)).replace(at, to.size(), to);
  };
  const size_t first = head(3).size();
  EXPECT_ERROR(summary(changed(3, "\4")), "version 4");
  EXPECT_ERROR(summary(changed(4, bytes(UINT32_MAX))), "beyond the limit");
  EXPECT_ERROR(summary(changed(53, bytes(uint16_t{0}))), "symbols have 0 bytes");
  EXPECT_ERROR(summary(changed(112, bytes(UINT32_MAX))), "does not fit");
  EXPECT_ERROR(summary(changed(first, bytes(uint8_t{0}))),
               c10::str("at byte ", first, " has the impossible length 0"));
  EXPECT_ERROR(summary(changed(first, "\5")), "too short for a bar");
  EXPECT_ERROR(data::DbnReader(TempFolder().write("a.zst", compressed("Date,Open,High"))),
               "not DBN");
}

/// The rows of a table without quotes, below its header.
std::vector<std::vector<std::string>> rows_of(const std::filesystem::path& file) {
  std::vector<std::vector<std::string>> rows;
  std::ifstream in(file);
  std::string line;
  for (std::getline(in, line); std::getline(in, line);) {
    std::istringstream fields(line);
    rows.emplace_back();
    for (std::string field; std::getline(fields, field, ',');) rows.back().push_back(field);
  }
  return rows;
}

TEST(Dbn, GivesTheValuesThatDatabentoAsserts) {
  const auto folder = public_data("dbn/official");
  SKIP_WITHOUT(folder);
  int files = 0;
  for (const std::filesystem::path& file : std::filesystem::directory_iterator(folder)) {
    const std::string name = file.filename();
    if (name.find(".dbn") == std::string::npos) continue;
    SCOPED_TRACE(name);
    ++files;
    const bool trades = name.find("trades") != std::string::npos;
    auto expected = rows_of(folder / (trades ? "expected_trades.csv" : "expected_ohlcv.csv"));
    std::erase_if(expected, [&](const auto& row) {
      return !trades && name.find(row[0]) == std::string::npos;
    });
    data::DbnReader reader(file);
    data::DbnRecords got;
    reader.read(got);
    ASSERT_EQ(got.bars.size() + got.trades.size(), expected.size());
    for (size_t i = 0; i < expected.size(); ++i) {
      const auto whole = [&](size_t column) { return std::stoll(expected[i][column]); };
      const auto price = [&](size_t column) { return std::stod(expected[i][column] + "e-9"); };
      if (trades) {
        const data::Trade& t = got.trades[i];
        EXPECT_EQ(std::tie(t.instrument, t.time, t.price, t.size, t.side),
                  std::tuple(uint32_t{5482}, whole(2), price(3), static_cast<uint32_t>(whole(4)),
                             expected[i][11][0]));
      } else {
        const data::Bar& b = got.bars[i];
        EXPECT_EQ(std::tie(b.time, b.open, b.high, b.low, b.close, b.volume),
                  std::tuple(whole(3), price(4), price(5), price(6), price(7),
                             std::stod(expected[i][8])));
        EXPECT_EQ(reader.symbol(b.instrument, b.time), "ESH1");
      }
    }
  }
  EXPECT_EQ(files, 25);
  EXPECT_ERROR(data::read_bars(folder / "test_data.ohlcv-1m.dbz"), "DBZ");
  const data::MarketSummary futures = data::summarize_market_data(public_data("dbn/nautilus"));
  EXPECT_EQ(std::tie(futures.bars, futures.volume, futures.trades), std::tuple(60, 2742, 120));
}

}  // namespace
}  // namespace hearth::testing
