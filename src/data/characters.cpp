#include <c10/util/flat_hash_map.h>
#include <hearth/data/characters.hpp>
#include <unicode/utf8.h>

#include "data/reading.hpp"
#include "data/tensors.hpp"
#include "data/text_stream.hpp"

namespace hearth::data {
namespace {

class Numbering {
 public:
  /// Returns how many bytes it took. Unless the text is `complete`, it leaves those that may be
  /// the start of a character.
  size_t add(std::string_view text, bool complete) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
    size_t at = 0;
    while (at + (complete ? 0 : U8_MAX_LENGTH) < text.size()) {
      const size_t start = at;
      U8_FWD_1(bytes, at, text.size());  // NOLINT(bugprone-inc-dec-in-conditions): ICU's macro
      const std::string_view character = text.substr(start, at - start);
      uint32_t packed = 0;
      character.copy(reinterpret_cast<char*>(&packed), sizeof(packed));
      const auto [entry, added] = known_.emplace(packed, static_cast<int32_t>(alphabet_.size()));
      if (added) alphabet_.emplace_back(character);
      block_.push_back(entry->second);
    }
    const size_t kinds = alphabet_.size();
    ids_.append(block_, kinds <= 1 << 8 ? at::kByte : kinds <= 1 << 15 ? at::kShort : at::kInt);
    return at;
  }

  [[nodiscard]] Characters result() const { return {alphabet_, ids_.values()}; }

 private:
  ska::flat_hash_map<uint32_t, int32_t> known_;
  std::vector<std::string> alphabet_;
  std::vector<int32_t> block_;
  detail::GrowingTensor ids_{at::kByte};
};

}  // namespace

Characters read_characters(const std::filesystem::path& file, const std::string& encoding) {
  return detail::within_memory(file, [&] {
    detail::TextStream stream(file, encoding, detail::LegacyText::KeepBytes);
    Numbering numbering;
    std::string text;
    while (stream.read(text)) {
      TORCH_CHECK(text.find('\0') == std::string::npos, file.string(),
                  ": the file holds binary data; expected text");
      text.erase(0, numbering.add(text, /*complete=*/false));
    }
    numbering.add(text, /*complete=*/true);
    return numbering.result();
  });
}

Characters to_characters(std::string_view text) {
  Numbering numbering;
  numbering.add(text, /*complete=*/true);
  return numbering.result();
}

}  // namespace hearth::data
