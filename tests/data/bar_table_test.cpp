#include <hearth/data/market_files.hpp>

#include <random>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

using data::DateOrder;

/// Each bar as "symbol time close volume;".
std::string read(const std::string& content, const data::MarketOptions& options = {}) {
  TempFolder folder;
  const data::MarketData market = data::read_bars(folder.write("X.csv", content), options);
  std::ostringstream out;
  out.precision(12);
  for (const data::BarSeries& s : market.series) {
    for (int64_t i = 0; i < s.time.numel(); ++i) {
      out << s.symbol << ' ' << data::format_time(s.time[i].item<int64_t>()) << ' '
          << s.close[i].item<double>() << ' ' << s.volume[i].item<double>() << ';';
    }
  }
  if (market.skipped_rows > 0) out << "skipped " << market.skipped_rows;
  return out.str();
}

constexpr const char* kHeader = "Date,Open,High,Low,Close,Volume\n";

std::string time_of(const std::string& written, DateOrder order = DateOrder::Auto) {
  const std::string bar =
      read(c10::str(kHeader, '"', written, "\",1,1,1,1,1\n"), {.date_order = order});
  return bar.substr(2, bar.find(' ', 2) - 2);
}

TEST(BarTable, ReadsFilesAsPeopleSaveThem) {
  const std::string expected =
      "X 2024-01-12T00:00:00Z 1200.5 1500;X 2024-01-15T00:00:00Z 1201.25 2000000;";
  for (const char* content : {
           "\xef\xbb\xbfVOLUME,close,Adj "
           "Close,low,HIGH,open,date\r\n1500,1200.5,9,1,1,1,2024-01-12\r\n2000000,1201.25,9,1,1,1,"
           "2024-01-15",
           "Prices of "
           "X\n\nDate;Open;High;Low;Close;Volume\n;EUR;EUR;EUR;EUR;shares\n12.01.2024;1;1;1;1.200,"
           "50;1.500\n\n15.01.2024;1;1;1;1.201,25;2.000.000\n",
           "Date, Close/Last, Volume, Open, High, "
           "Low\n01/15/2024,\"$1,201.25\",\"2,000,000\",$1,$1,$1\n01/12/2024, $1200.5, "
           "1500,$1,$1,$1\n",
           "\"Date\",\"Price\",\"Open\",\"High\",\"Low\",\"Vol.\",\"Change %\"\n\"Jan 15, "
           "2024\",\"1,201.25\",1,1,1,\"2.00M\",\"0.1%\"\n\"Jan 12, "
           "2024\",\"1,200.50\",1,1,1,\"1.50K\",\"0%\"\n",
           "Price,Close,High,Low,Open,Volume\nTicker,X,X,X,X,X\nDate,,,,,\n2024-01-12,1200.5,1,1,1,"
           "1500\n2024-01-15,1201.25,1,1,1,2e6\n",
           "<DATE>\t<TIME>\t<OPEN>\t<HIGH>\t<LOW>\t<CLOSE>\t<TICKVOL>\t<VOL>\t<SPREAD>\n2024.01."
           "12\t00:00:00\t1\t1\t1\t1200.5\t1500\t0\t2\n2024.01.15\t00:00:00\t1\t1\t1\t1201."
           "25\t2000000\t0\t2\n",
           "<TICKER>,<PER>,<DATE>,<TIME>,<OPEN>,<HIGH>,<LOW>,<CLOSE>,<VOL>\nX,D,20240112,000000,1,"
           "1,1,1200.5,1500\nX,D,20240115,0,1,1,1,1201.25,2000000\n",
           "2024.01.12,00:00,1200,1300,1100,1200.5,1500\n2024.01.15,00:00,1200,1300,1100,1201.25,"
           "2000000\n",
           "Daily open, high, low and "
           "close\nDate\tOpen\tHigh\tLow\tClose\tVolume\n2024-01-12\t1\t1\t1\t1200.5\t1500\n2024-"
           "01-15\t1\t1\t1\t1201.25\t2000000\n",
           "Daily open, high, low and "
           "close\nName,Date,Open,High,Low,Close,Volume\nX,2024-01-12,1,1,1,1200.5,1500\nX,2024-01-"
           "15,1,1,1,1201.25,2000000\n",
           "12.01.2024;1200;1300;1100;1200,5;1500\n15.01.2024;1200;1300;1100;1201,25;2000000\n",
           ",open,high,low,close,volume\n1705017600000,1,1,1,1200.5,1500\n1705276800000,1,1,1,1201."
           "25,2000000\n",
       }) {
    EXPECT_EQ(read(content), expected) << content;
  }
}

TEST(BarTable, KeepsSymbolsApartAndCountsWhatItSkips) {
  EXPECT_EQ(read("symbol,date,open,high,low,close\nB,2024-01-02,1,1,1,2\nA,2024-01-02,1,1,1,-3\n"
                 "A,2024-01-03,null,null,null,null\nA,2024-01-04,,,,\nTotal,,2,2,2,-1\nFrom a data "
                 "vendor\n"),
            "A 2024-01-02T00:00:00Z -3 0;B 2024-01-02T00:00:00Z 2 0;skipped 2");
  EXPECT_EQ(read(kHeader), "");
  EXPECT_EQ(read("ticker,date,open,high,low,close\n# a,b,c,d,e,1\n#A,2024-01-02,1,1,1,2\n"),
            "#A 2024-01-02T00:00:00Z 2 0;");
  const auto block = [](const char* name) {
    return c10::str("Price,Close,High,Low,Open\nTicker,", name, ",,,\n2024-01-02,2,1,1,1\n");
  };
  EXPECT_EQ(read(block("A") + block("B")),
            "A 2024-01-02T00:00:00Z 2 0;B 2024-01-02T00:00:00Z 2 0;");
}

TEST(BarTable, ReadsTheUsualSpellingsOfATime) {
  for (const char* written : {"2024-03-15T14:30:00Z",
                              "2024-03-15 14:30",
                              "2024-03-15 15:30:00+01:00",
                              "2024-03-15T09:30:00.000-0500",
                              "2024/3/15 14:30 UTC",
                              "3/15/2024 2:30 PM",
                              "15/03/24 14:30",
                              "15.03.2024 16:30:00.000 GMT+0200",
                              "15-Mar-24 14:30",
                              "Friday, March 15, 2024 2:30:00 pm",
                              "15 Mar 2024 20:00 +05:30",
                              "20240315 143000",
                              "202403151430",
                              "20240315T143000Z",
                              "20240315 10:30:00 US/Eastern",
                              "2024-03-15 23:30 Japan",
                              "2024-03-15T15:30+01:00[Europe/Paris]",
                              "1710513000",
                              "1710513000.0",
                              "1710513000000",
                              "1710513000000000",
                              "1710513000000000000",
                              "45366.604166667"}) {
    EXPECT_EQ(time_of(written), "2024-03-15T14:30:00Z") << written;
  }
  EXPECT_EQ(time_of("1962-01-02 12:00:00.25 AM"), "1962-01-02T00:00:00.250Z");
  EXPECT_EQ(time_of("2024-01-15 09:30 America/New_York"), "2024-01-15T14:30:00Z");
  EXPECT_EQ(time_of("Tues, 3 Sept 2024 24:00"), "2024-09-04T00:00:00Z");
  EXPECT_EQ(time_of("02-Jan-62"), "1962-01-02T00:00:00Z");
  EXPECT_EQ(read("date,time,open,high,low,close\n2024-01-02 00:00:00,09:30,1,1,1,2\n"),
            "X 2024-01-02T09:30:00Z 2 0;");
  EXPECT_EQ(read("date,time,open,high,low,close\n2024-01-02,1899-12-30 09:30,1,1,1,2\n"),
            "X 2024-01-02T09:30:00Z 2 0;");
  for (const char* bad :
       {"2024-03-15 14.30", "050315", "2023-02-29", "2024-03-15 25:00", "2024-03-15 14:30 CEST",
        "2024-03-15 14:30 BST", "2024-03-15 14:30 Mars/Base", "12", "9999-01-01", "2024-03"}) {
    EXPECT_ERROR(time_of(bad), "X.csv:2: ") << bad;
  }
}

TEST(BarTable, ReadsBackAnyTimeThatItWrites) {
  std::mt19937_64 random(0);
  for (int i = 0; i < 200; ++i) {
    const std::string written = data::format_time(static_cast<int64_t>(random()) / 2);
    EXPECT_EQ(time_of(written), written);
  }
}

TEST(BarTable, NamesTheOptionThatSettlesAnAmbiguity) {
  EXPECT_ERROR(time_of("03/04/2024"), "X.csv:2: the dates are ambiguous");
  EXPECT_ERROR(time_of("24-03-15"), "--date-order");
  EXPECT_ERROR(read(c10::str(kHeader, "24/03/15,1,1,1,1,1\n24/03/18,1,1,1,1,1\n")), "--date-order");
  EXPECT_THAT(read(c10::str(kHeader, "15/03/24,1,1,1,1,1\n18/03/24,1,1,1,1,1\n")),
              HasSubstr("2024-03-18"));
  EXPECT_EQ(time_of("03/04/2024", DateOrder::DayFirst), "2024-04-03T00:00:00Z");
  EXPECT_EQ(time_of("03/04/2024", DateOrder::MonthFirst), "2024-03-04T00:00:00Z");
  EXPECT_EQ(time_of("24-03-15", DateOrder::YearFirst), "2024-03-15T00:00:00Z");
  EXPECT_THAT(read(c10::str(kHeader, "03/04/2024,1,1,1,1,1\n13/04/2024,1,1,1,1,1\n")),
              HasSubstr("2024-04-03"));
  EXPECT_ERROR(read(c10::str(kHeader, "13/04/2024,1,1,1,1,1\n04/14/2024,1,1,1,1,1\n")),
               "X.csv:3: there is no such date");
  EXPECT_ERROR(read("date;open;high;low;close\n2024-01-02;1,250;1,250;1,250;1,250\n"),
               "decimal mark");
}

TEST(BarTable, RefusesWhatItWouldHaveToGuess) {
  const std::string good = c10::str(kHeader, "2024-01-02,1,1,1,1,1\n");
  EXPECT_ERROR(read(good + "2024-01-03,1,1,1"), "X.csv:3: the row is cut short");
  EXPECT_ERROR(read(good + "2024-01-03,1,1,1,1,"), "X.csv:3: the row is cut short");
  EXPECT_ERROR(read(good + "Date,Close,High,Low,Open,Volume\n"),
               "X.csv:3: this header has another order");
  EXPECT_ERROR(read(good + "2024-01-02,1,1,1,2,1\n2024-01-02,1,1,1,3,1\n2024-01-02,1,1,1,4,1\n"),
               "3 of 4 bars repeat a time");
  EXPECT_ERROR(read(good + "2024-01"), "X.csv:3: column \"Date\" is \"2024-01\"");
  EXPECT_ERROR(read(good + "2024-01-03,1,x,1,1,1\n"), "column \"High\" is \"x\"");
  EXPECT_ERROR(read(good + "soon,1,1,1,1,1\n"), "expected a date");
  EXPECT_ERROR(read("Date,Open,High,Low,Close,Close\n2024-01-02,1,1,1,1,2\n"),
               "several columns are named \"Close\"");
  EXPECT_ERROR(read("Datum,Schluss,Hoch,Tief,Erster\n2024-01-02,2,3,1,2\n"), "no header");
  EXPECT_ERROR(read("2024-01-02,5,1,3,2\n"), "add a header");
  EXPECT_ERROR(read("open,high,low,close\n1,1,1,1\n"), "no date or time column");
}

TEST(BarTable, FindsColumnsThatHaveOrnamentsOrNoUsualName) {
  for (const char* content : {
           "date,1. open,2. high,3. low,4. close,5. adjusted close,6. "
           "volume\n2024-03-15,1,1,1,2,9,9611909\n",
           "Date ,OPEN ,HIGH ,LOW ,PREV. CLOSE ,close (₹),VOLUME "
           "\n15-Mar-2024,1,1,1,9,₹2,\"96,11,909\"\n",
           ",start_time,Open,High,Low,Close,Volume\n20000,2024-03-15,1,1,1,2,9611909\n",
           "ticker,volume,open,close,high,low,cap,window_start\nX,9611909,1,2,1,1,1800000000,"
           "1710460800000000000\n",
           "name,date,open,high,low,close,volume\n2781,2024-03-15,1,1,1,2,9611909\n",
           "Date;Open;High;Low;Close;Volume\n15/03/2024;1;1;1;2,0;9\xa0"
           "611\xa0"
           "909\n",
       }) {
    EXPECT_EQ(read(content), "X 2024-03-15T00:00:00Z 2 9611909;") << content;
  }
  EXPECT_EQ(read("date,open,high,low,close,symbol\n2024-03-15,1,1,1,2,\"A \"\"B\"\"\"\n"),
            "A \"B\" 2024-03-15T00:00:00Z 2 0;");
  EXPECT_ERROR(read(",open,high,low,close\n20000,1,1,1,1\n20001,1,1,1,1\n20002,1,1,1,1\n"),
               "--columns date=");
  EXPECT_ERROR(read("date,open,high,low,close,Volume BTC,Volume USD\n2024-03-15,1,1,1,1,2,3\n"),
               "column \"Volume BTC\" and column \"Volume USD\" could both be the volume");
}

TEST(BarTable, TheUserSettlesAHeaderInAnyLanguage) {
  const std::string content = "行情\n收盘,日期,开盘,最高,最低,成交量\n2,2024-03-15,1,3,1,50\n";
  EXPECT_ERROR(read(content), "The columns are \"收盘\", \"日期\"");
  EXPECT_ERROR(read(content), "--columns open=NAME,high=NAME,low=NAME,close=NAME");
  data::ColumnChoices columns{
      {"open", "开盘"}, {"high", "最高"}, {"low", "最低"}, {"close", "收盘"}, {"volume", "成交量"}};
  EXPECT_EQ(read(content, {.columns = columns}), "X 2024-03-15T00:00:00Z 2 50;");
  columns["low"] = "低";
  EXPECT_ERROR(read(content, {.columns = columns}), "there is no column \"低\"");
  columns = {{"close", "1"}, {"date", "2"}, {"open", "3"}, {"high", "4"}, {"low", "5"}};
  EXPECT_EQ(read(content, {.columns = columns}), "X 2024-03-15T00:00:00Z 2 0;");
}

TEST(BarTable, AccountsForEachRowAndColumn) {
  TempFolder folder;
  const auto file = folder.write(
      "X.csv",
      "Prices\n,Date,Open,High,Low,Close,Adj Close\n# a comment\n"
      "0,2024-01-02,1,1,1,2,2\n1,#VALUE!,1,1,1,2,2\n2,2024-01-04,1,1,1,#N/A,2\nTotal,,2,2,2,4,4\n");
  const data::MarketData market = data::read_bars(file);
  EXPECT_EQ(std::tie(market.skipped_rows, market.report.ignored_rows,
                     market.series.at(0).missing_volumes),
            std::tuple(2, 3, 1));
  EXPECT_EQ(market.report.first_ignored_row, file.string() + ":1");
  EXPECT_THAT(market.report.ignored_columns, ::testing::ElementsAre("column 1", "Adj Close"));
  EXPECT_THAT(market.report.text(), HasSubstr("1 bar(s) are missing their volume"));
  EXPECT_EQ(read(c10::str(kHeader, "#VALUE!,1,1,1,1,1\n#NV,1,1,1,1,1\n######,1,1,1,1,1\n")),
            "skipped 3");
}

TEST(BarFolder, MergesTheFilesOfASymbol) {
  TempFolder folder;
  folder.write("A-01.csv", c10::str(kHeader, "2024-01-30,1,1,1,1,5\n2024-01-31,1,1,1,2,\n"));
  folder.write("A-02.txt", c10::str(kHeader, "2024-02-01,1,1,1,3,5\n"));
  folder.write("README.txt", "Columns\nDate, Open, High, Low, Close\n2024 edition\n");
  folder.write("plot.png", "");
  const data::MarketData apart = data::read_bars(folder.path());
  EXPECT_EQ(apart.series.size(), 2);
  EXPECT_THAT(apart.report.ignored_files, ::testing::ElementsAre("README.txt", "plot.png"));
  EXPECT_THAT(apart.report.text(), HasSubstr("A-01 and A-02 are separate symbols"));

  // The same day again, by the clocks of Tokyo.
  folder.write("A-03.csv", c10::str(kHeader, "2024-01-31T00:00+09:00,1,1,1,2,7\n"));
  for (const data::MarketOptions& options :
       {data::MarketOptions{.symbol = "A"}, {.symbol_pattern = "(.+)-"}}) {
    const data::MarketSummary s = data::summarize_market_data(folder.path(), options);
    EXPECT_EQ(std::tie(s.bars, s.duplicate_bars, s.missing_volumes, s.volume),
              std::tuple(3, 1, 0, 17));
    EXPECT_THAT(s.symbols, ::testing::ElementsAre("A"));
  }
  folder.write("A-04.csv", c10::str(kHeader, "2024-02-01,1,1,1,4,5\n"));
  EXPECT_ERROR(data::read_bars(folder.path(), {.symbol = "A"}),
               "A-04.csv: the bar of A at 2024-02-01T00:00:00Z conflicts with");
  EXPECT_ERROR(data::read_bars(folder.path(), {.symbol_pattern = "B"}),
               "finds nothing in \"A-01\"");
  EXPECT_ERROR(data::read_bars(folder.path(), {.symbol_pattern = "("}), "is no regular expression");
}

TEST(BarFolder, ABarKeepsTheDateOfItsOwnZone) {
  TempFolder folder;
  folder.write("a.csv", c10::str(kHeader, "1970-01-05 00:00+09:00,1,1,1,1,1\n"));
  folder.write("b.csv", c10::str(kHeader, "1970-01-05 23:00-05:00,1,1,1,1,1\n"));
  const data::MarketData market = data::read_bars(folder.path());
  ASSERT_EQ(market.series.size(), 2);
  for (const data::BarSeries& series : market.series) EXPECT_EQ(series.date.item<int64_t>(), 4);
}

TEST(BarTable, ReadsVendorsExports) {
  SKIP_WITHOUT(public_data("ohlcv-daily"));
  const data::MarketSummary daily = data::summarize_market_data(public_data("ohlcv-daily"));
  EXPECT_EQ(daily.symbols.size(), 88);
  EXPECT_EQ(daily.skipped_rows, 3);
  EXPECT_EQ(data::summarize_market_data(public_data("ohlcv-minute")).bars, 29'996);
  const auto of = [](const char* name) {
    return data::summarize_market_data(public_data("ohlcv-exports") / name);
  };
  EXPECT_EQ(of("nasdaq_HistoricalQuotes.csv").last_close, 1419.85);
  EXPECT_EQ(data::format_time(*of("yfinance_history_ASAI-L-1h.csv").first_time),
            "2024-10-21T09:00:00Z");
}

}  // namespace
}  // namespace hearth::testing
