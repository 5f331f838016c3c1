// Databento's DBN, versions 1 to 3, plain or under zstd.
#pragma once

#include <hearth/detail/export.hpp>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace hearth::data {

/// Times are nanoseconds since 1970 in UTC. A spread's prices can be zero or negative.
struct Bar {
  int64_t time = 0;
  double open = 0;
  double high = 0;
  double low = 0;
  double close = 0;
  double volume = 0;
  uint32_t instrument = 0;
};

struct Trade {
  int64_t time = 0;
  double price = 0;
  uint32_t size = 0;
  uint32_t instrument = 0;
  char side = 'N';  ///< Of the aggressor: 'A' sold, 'B' bought, and 'N' is unknown.
  /// When Databento got it. Files are sorted by this time, and `DbnReader::symbol` goes by it.
  int64_t received = 0;
};

struct DbnMetadata {
  int version = 0;
  std::string dataset = {};
  std::vector<std::string> symbols = {};  ///< As they were asked for.
};

/// The bars and trades of one stretch of a file, each in the file's order.
struct DbnRecords {
  std::vector<Bar> bars = {};
  std::vector<Trade> trades = {};
  int64_t skipped = 0;  ///< Those with an undefined price or time.
  int64_t others = 0;   ///< Records of other kinds, which are passed over.
};

/// Reads a file of any size in constant memory. Other kinds of record are passed over. A file that
/// is cut short or damaged throws c10::Error, with its name and the place.
class HEARTH_API DbnReader {
 public:
  explicit DbnReader(const std::filesystem::path& file);
  DbnReader(DbnReader&&) noexcept;
  DbnReader& operator=(DbnReader&&) noexcept;
  ~DbnReader();

  [[nodiscard]] const DbnMetadata& metadata() const;

  /// Replaces the contents of `records` with the next stretch. Returns false at the end.
  bool read(DbnRecords& records);

  /// The instrument's symbol on the day of `time`, or its number where the file does not say.
  [[nodiscard]] std::string symbol(uint32_t instrument, int64_t time) const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace hearth::data
