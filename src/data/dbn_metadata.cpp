#include "data/dbn_metadata.hpp"

#include <c10/util/StringUtil.h>

#include <algorithm>

#include "data/numbers.hpp"

namespace hearth::data::detail {
namespace {

constexpr uint32_t kLargestMetadata = uint32_t{256} << 20;
constexpr size_t kFixedBytes = 104;  // after the first 8, up to the lists
constexpr char kInstrumentIds = 0;   // the symbology whose symbols are numbers

/// Reads no further than the stated length, and holds no more than one field.
class MetadataFields {
 public:
  MetadataFields(ByteStream& stream, size_t length) : stream_(stream), left_(length) {}

  std::string_view take(size_t size) {
    if (size > left_) stream_.fail("the DBN metadata does not fit its stated length");
    buffer_.resize(size);
    if (stream_.read(buffer_.data(), size) != size)
      stream_.fail("the file is cut short within its metadata");
    left_ -= size;
    return buffer_;
  }

  uint32_t number() {
    take(sizeof(uint32_t));
    return load<uint32_t>(buffer_.data());
  }

  void skip_padding() {
    while (left_ > 0) take(std::min<size_t>(left_, 4096));
  }

 private:
  ByteStream& stream_;
  size_t left_;
  std::string buffer_;
};

void read_mappings(MetadataFields& fields, bool ids_asked_for, DbnHead& head) {
  for (uint32_t mappings = fields.number(); mappings > 0; --mappings) {
    const std::string asked = padded_text(fields.take(head.symbol_length));
    for (uint32_t spans = fields.number(); spans > 0; --spans) {
      const uint32_t start = fields.number();
      const uint32_t end = fields.number();
      const std::string answer = padded_text(fields.take(head.symbol_length));
      if (const auto id = plain_number<uint32_t>(ids_asked_for ? asked : answer)) {
        head.spans[{*id, start}] = {end, ids_asked_for ? answer : asked};
      }
    }
  }
}

}  // namespace

std::string padded_text(std::string_view field) {
  std::string text(field.substr(0, field.find('\0')));
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

DbnHead read_dbn_head(ByteStream& stream) {
  std::string start(8, '\0');
  const size_t found = stream.read(start.data(), start.size());
  if (!start.starts_with("DBN"))
    stream.fail("this is not DBN; of compressed files, only DBN is read");
  if (found < start.size()) stream.fail("the file is cut short within its metadata");
  const int version = static_cast<uint8_t>(start[3]);
  if (version < 1 || version > 3)
    stream.fail(c10::str("this is DBN version ", version, "; expected 1 to 3"));
  const auto length = load<uint32_t>(&start[4]);
  if (length > kLargestMetadata) {
    stream.fail(
        c10::str("the DBN metadata claims ", length, " bytes, beyond the limit of 256 MiB"));
  }

  MetadataFields fields(stream, length);
  const std::string fixed = start + std::string(fields.take(kFixedBytes));
  DbnHead head{.metadata = {version, padded_text(fixed.substr(8, 16))},
               .bytes = start.size() + length,
               .symbol_length = version == 1 ? size_t{22} : load<uint16_t>(&fixed[53]),
               .spans = {}};
  if (head.symbol_length < 22 || head.symbol_length > 256) {
    stream.fail(
        c10::str("the DBN symbols have ", head.symbol_length, " bytes; expected 22 to 256"));
  }
  if (load<uint32_t>(&fixed[108]) != 0)
    stream.fail("the DBN file has a schema definition, which none should");
  for (int list = 0; list < 3; ++list) {  // asked for, partly found, and not found
    for (uint32_t count = fields.number(); count > 0; --count) {
      const std::string_view symbol = fields.take(head.symbol_length);
      if (list == 0) head.metadata.symbols.push_back(padded_text(symbol));
    }
  }
  read_mappings(fields,
                fixed[version == 1 ? 58 : 50] == kInstrumentIds &&
                    fixed[version == 1 ? 59 : 51] != kInstrumentIds,
                head);
  fields.skip_padding();
  return head;
}

}  // namespace hearth::data::detail
