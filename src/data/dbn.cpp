// A record starts with its length in 4-byte words, its type, a publisher, the instrument at byte 4
// and the time at byte 8. Prices are in units of 1e-9.
#include <c10/util/StringUtil.h>

#include <chrono>

#include "data/dbn_metadata.hpp"

namespace hearth::data {
namespace {

using detail::load;

constexpr size_t kHeaderBytes = 16;
constexpr size_t kBarBytes = 56;
constexpr size_t kTradeBytes = 48;
constexpr uint8_t kTrade = 0x00;
constexpr uint8_t kSymbolMapping = 0x16;
constexpr int64_t kUndefinedPrice = INT64_MAX;

bool is_bar(uint8_t type) { return (type >= 0x20 && type <= 0x24) || type == 0x11; }

/// Unlike a product with 1e-9, the quotient is the double nearest to the decimal price.
double price(int64_t units) { return static_cast<double>(units) / 1e9; }

uint32_t yyyymmdd(int64_t time) {
  namespace chrono = std::chrono;
  const chrono::year_month_day date(chrono::floor<chrono::days>(
      chrono::sys_time<chrono::nanoseconds>(chrono::nanoseconds(time))));
  return static_cast<int>(date.year()) * 10000 + static_cast<unsigned>(date.month()) * 100 +
         static_cast<unsigned>(date.day());
}

}  // namespace

class DbnReader::State {
 public:
  explicit State(const std::filesystem::path& file)
      : stream_(file), head(detail::read_dbn_head(stream_)) {}

  bool read(DbnRecords& records) {
    records.bars.clear();
    records.trades.clear();
    records.skipped = records.others = 0;
    const size_t added = stream_.read(buffer_.data() + held_, buffer_.size() - held_);
    if (added == 0 && held_ > 0) fail(0, "is cut short by the end of the file");
    held_ += added;
    size_t at = 0;
    while (held_ - at >= kHeaderBytes) {
      const size_t size = size_t{4} * static_cast<uint8_t>(buffer_[at]);
      if (size < kHeaderBytes) fail(at, c10::str("has the impossible length ", size));
      if (size > held_ - at) break;
      decode(at, size, records);
      at += size;
    }
    std::memmove(buffer_.data(), buffer_.data() + at, held_ -= at);
    consumed_ += at;
    return added > 0;
  }

 private:
  void decode(size_t at, size_t size, DbnRecords& records) {
    const char* record = &buffer_[at];
    const auto type = static_cast<uint8_t>(record[1]);
    const auto instrument = load<uint32_t>(record + 4);
    const auto time = load<int64_t>(record + 8);  // An undefined one reads as -1.
    if (is_bar(type)) {
      if (size < kBarBytes) fail(at, "is too short for a bar");
      const auto p = load<std::array<int64_t, 4>>(record + 16);
      if (time < 0 || std::max({p[0], p[1], p[2], p[3]}) == kUndefinedPrice) {
        ++records.skipped;
        return;
      }
      records.bars.push_back({time, price(p[0]), price(p[1]), price(p[2]), price(p[3]),
                              static_cast<double>(load<uint64_t>(record + 48)), instrument});
    } else if (type == kTrade) {
      if (size < kTradeBytes) fail(at, "is too short for a trade");
      const auto units = load<int64_t>(record + 16);
      if (time < 0 || units == kUndefinedPrice) {
        ++records.skipped;
        return;
      }
      const auto received = load<int64_t>(record + 32);
      records.trades.push_back({time, price(units), load<uint32_t>(record + 24), instrument,
                                record[29], received > 0 ? received : time});
    } else if (type == kSymbolMapping) {
      // Live recordings name their instruments here. From version 2, a byte precedes each symbol.
      const size_t second = kHeaderBytes + head.symbol_length + (head.metadata.version > 1 ? 2 : 0);
      if (size < second + head.symbol_length) fail(at, "is too short for a symbol mapping");
      // The first name also covers what is replayed from before it.
      const uint32_t day = time > 0 && head.spans.contains({instrument, 0}) ? yyyymmdd(time) : 0;
      head.spans[{instrument, day}] = {UINT32_MAX,
                                       detail::padded_text({record + second, head.symbol_length})};
    } else {
      ++records.others;
    }
  }

  [[noreturn]] void fail(size_t at, const std::string& what) const {
    stream_.fail(c10::str("the record at byte ", head.bytes + consumed_ + at, ' ', what));
  }

  detail::ByteStream stream_;
  std::vector<char> buffer_ = std::vector<char>(size_t{1} << 17);
  size_t held_ = 0;
  size_t consumed_ = 0;

 public:
  detail::DbnHead head;
};

DbnReader::DbnReader(const std::filesystem::path& file) : state_(std::make_unique<State>(file)) {}
DbnReader::DbnReader(DbnReader&&) noexcept = default;
DbnReader& DbnReader::operator=(DbnReader&&) noexcept = default;
DbnReader::~DbnReader() = default;

const DbnMetadata& DbnReader::metadata() const { return state_->head.metadata; }

bool DbnReader::read(DbnRecords& records) { return state_->read(records); }

std::string DbnReader::symbol(uint32_t instrument, int64_t time) const {
  const auto& spans = state_->head.spans;
  const uint32_t day = yyyymmdd(time);
  const auto after = spans.upper_bound({instrument, day});
  if (after != spans.begin()) {
    const auto& [key, span] = *std::prev(after);
    if (key.first == instrument && day < span.end && !span.symbol.empty()) return span.symbol;
  }
  return std::to_string(instrument);
}

}  // namespace hearth::data
