// Databento's DBN, versions 1 to 3, plain or under zstd.
#pragma once

#include <hearth/detail/export.hpp>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace hearth::data {

/// One instrument's prices and volume over one interval. Times are nanoseconds since 1970 in UTC. A
/// spread's prices can be zero or negative.
struct Bar {
  int64_t time = 0;   ///< The start of the interval.
  double open = 0;    ///< The price of its first trade.
  double high = 0;    ///< The highest price of its trades.
  double low = 0;     ///< The lowest price of its trades.
  double close = 0;   ///< The price of its last trade.
  double volume = 0;  ///< The sum of the sizes of its trades.
  /// The file's number for it, which `DbnReader::symbol` turns into a name.
  uint32_t instrument = 0;
};

/// One trade of an instrument. Times are nanoseconds since 1970 in UTC.
struct Trade {
  int64_t time = 0;   ///< When it took place, by the venue's clock.
  double price = 0;   ///< The file's fixed-point price, divided by 10^9.
  uint32_t size = 0;  ///< The number of shares or contracts.
  /// The file's number for it, which `DbnReader::symbol` turns into a name.
  uint32_t instrument = 0;
  char side = 'N';  ///< What the aggressor did: 'A' sold, 'B' bought, and 'N' is unknown.
  /// When Databento got it. Files are sorted by this time, and `DbnReader::symbol` goes by it.
  int64_t received = 0;
};

/// What the header of a DBN file says.
struct DbnMetadata {
  int version = 0;                        ///< The version of the format, from 1 to 3.
  std::string dataset = {};               ///< Databento's code for the source, such as "GLBX.MDP3".
  std::vector<std::string> symbols = {};  ///< The symbols as Databento was asked for them.
};

/// The bars and trades of one stretch of a file, each in the file's order.
struct DbnRecords {
  std::vector<Bar> bars = {};      ///< The OHLCV records, of any interval and instrument.
  std::vector<Trade> trades = {};  ///< The records of single trades, of any instrument.
  int64_t skipped = 0;             ///< This many were left out for an undefined price or time.
  int64_t others = 0;              ///< This many records were of other kinds, and were passed over.
};

/// Reads a file of any size in constant memory. Other kinds of record are passed over. A file that
/// is cut short or damaged throws c10::Error, with its name and the place.
class HEARTH_API DbnReader {
 public:
  /// Opens the file, which may be compressed with zstd, and reads its header.
  explicit DbnReader(const std::filesystem::path& file);
  /// Takes over the other reader's file and position. Don't use the other afterwards.
  DbnReader(DbnReader&&) noexcept;
  /// Closes this reader's file, and takes over the other's.
  DbnReader& operator=(DbnReader&&) noexcept;
  ~DbnReader();

  /// Returns the header, which is known before the first `read`.
  [[nodiscard]] const DbnMetadata& metadata() const;

  /// Replaces the contents of `records` with the next stretch. Returns false at the end.
  bool read(DbnRecords& records);

  /// Returns the instrument's symbol on the day of `time`, or its number where the file does not
  /// say.
  [[nodiscard]] std::string symbol(uint32_t instrument, int64_t time) const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace hearth::data
