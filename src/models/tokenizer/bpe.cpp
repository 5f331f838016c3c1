#include "models/tokenizer/bpe.hpp"

#include <fmt/format.h>
#include <hearth/device/log.hpp>

#include <queue>

#include "models/tokenizer/component.hpp"
#include "models/tokenizer/unicode.hpp"

namespace hearth::detail {
namespace {

/// GPT-2's alphabet: a printable byte of Latin-1 is its own character, and the others take the
/// characters from U+0100 on, in order.
struct ByteAlphabet {
  ByteAlphabet() {
    char16_t next_spare = 0x100;
    for (char16_t byte = 0; byte < 0x100; ++byte) {
      const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
      const char16_t character = printable ? byte : next_spare++;
      icu::UnicodeString(character).toUTF8String(spellings[byte]);
      bytes.emplace(character, static_cast<char>(byte));
    }
  }

  std::array<std::string, 256> spellings;
  std::unordered_map<char16_t, char> bytes;
};

const ByteAlphabet& byte_alphabet() {
  static const ByteAlphabet alphabet;
  return alphabet;
}

std::string spelling_of(std::string_view bytes) {
  const ByteAlphabet& alphabet = byte_alphabet();
  std::string token;
  for (const char byte : bytes) token += alphabet.spellings[static_cast<uint8_t>(byte)];
  return token;
}

/// Old files name no type, and `tokenizers` tells it by the fields.
Json type_of_model(const Json& model) {
  if (model.contains("type")) return model.at("type");
  if (model.contains("merges")) return "BPE";
  if (model.at("vocab").is_array()) return "Unigram";
  return model.contains("max_input_chars_per_word") ? "WordPiece" : "WordLevel";
}

void check_plain_bpe(const Json& model) {
  const Json type = type_of_model(model);
  check_supported(type == "BPE", "model", type);
  const std::array<std::pair<const char*, Json>, 4> neutral_values{
      {{"byte_fallback", false},
       {"dropout", 0},
       {"continuing_subword_prefix", ""},
       {"end_of_word_suffix", ""}}};
  for (const auto& [option, neutral] : neutral_values) {
    const Json& value = field_or_null(model, option);
    check_supported(value.is_null() || value == neutral, "BPE option", option);
  }
}

/// A merge is ["a", "b"], or in older files "a b".
std::pair<std::string, std::string> parts_of_merge(const Json& merge) {
  if (merge.is_array() && merge.size() == 2) return merge;
  const auto line = merge.is_string() ? merge.get<std::string>() : "";
  TORCH_CHECK(std::ranges::count(line, ' ') == 1, "the merge ", merge.dump(), " is not two tokens");
  const size_t space = line.find(' ');
  return {line.substr(0, space), line.substr(space + 1)};
}

uint64_t key_of_pair(TokenId left, TokenId right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

}  // namespace

TokenId read_token_id(const Json& value) {
  TORCH_CHECK(value.is_number_unsigned() && value.get<uint64_t>() < INT32_MAX, value.dump(),
              " is not a valid token id");
  return value.get<TokenId>();
}

std::string bytes_of_token(const std::string& token) {
  const ByteAlphabet& alphabet = byte_alphabet();
  const icu::UnicodeString characters = to_utf16(token);
  std::string bytes;
  for (int32_t i = 0; i < characters.length(); ++i) {
    const auto byte = alphabet.bytes.find(characters[i]);
    if (byte == alphabet.bytes.end()) return token;
    bytes += byte->second;
  }
  return bytes;
}

Bpe::Bpe(const Json& model) {
  check_plain_bpe(model);
  const Json& vocab = model.at("vocab");
  TORCH_CHECK(vocab.is_object(), "the model's \"vocab\" is not a map of tokens to ids");
  vocabulary_.reserve(vocab.size());
  for (const auto& [token, id] : vocab.items()) vocabulary_.emplace(token, read_token_id(id));
  read_merges(model.at("merges"));
  for (size_t byte = 0; byte < byte_ids_.size(); ++byte) {
    const auto found = vocabulary_.find(byte_alphabet().spellings[byte]);
    if (found != vocabulary_.end()) byte_ids_[byte] = found->second;
  }
  const Json& unknown = field_or_null(model, "unk_token");
  if (!unknown.is_null() && std::ranges::count(byte_ids_, std::optional<TokenId>()) > 0) {
    const auto found = vocabulary_.find(unknown.get<std::string>());
    TORCH_CHECK(found != vocabulary_.end(), "the vocabulary lacks the unk_token ", unknown.dump());
    unknown_ = found->second;
  }
  fuse_unknown_ = field_or_null(model, "fuse_unk") == true;
  ignore_merges_ = field_or_null(model, "ignore_merges") == true;
}

void Bpe::read_merges(const Json& merges) {
  TORCH_CHECK(merges.is_array(), "the model's \"merges\" is not a list");
  merges_.reserve(merges.size());
  int32_t rank = 0;
  for (const Json& merge : merges) {
    if (merge.is_string() && merge.get_ref<const std::string&>().starts_with("#version")) continue;
    const auto id_of = [&](const std::string& token) {
      const auto found = vocabulary_.find(token);
      TORCH_CHECK(found != vocabulary_.end(), "the merge ", merge.dump(), " needs the token ",
                  Json(token).dump(), ", which the vocabulary lacks");
      return found->second;
    };
    const auto [left, right] = parts_of_merge(merge);
    const uint64_t pair = key_of_pair(id_of(left), id_of(right));
    merges_[pair] = {.rank = rank++, .result = id_of(left + right)};
  }
}

const Bpe::Merge* Bpe::find_merge(TokenId left, TokenId right) const {
  const auto found = merges_.find(key_of_pair(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

std::vector<TokenId> Bpe::ids_of_bytes(std::string_view word) const {
  std::vector<TokenId> symbols;
  symbols.reserve(word.size());
  bool after_unknown = false;
  for (const char character : word) {
    const auto byte = static_cast<uint8_t>(character);
    const std::optional<TokenId> id = byte_ids_[byte];
    if (id) {
      symbols.push_back(*id);
    } else if (unknown_) {
      if (!fuse_unknown_ || !after_unknown) symbols.push_back(*unknown_);
    } else if (!warned_of_dropping_.exchange(true)) {
      log(LogLevel::Warning,
          fmt::format("the tokenizer has no token for the byte 0x{:02X}, so it is dropped from the "
                      "text, as is every other byte without a token",
                      byte));
    }
    after_unknown = !id;
  }
  return symbols;
}

/// The symbols form a linked list, and a heap holds the pairs that could merge: the lowest rank
/// first, and among equals the leftmost. A pair that has changed since is dropped when it comes up.
void Bpe::merge(std::vector<TokenId>& symbols) const {
  constexpr TokenId kAbsorbed = -1;
  struct Links {
    int32_t previous;
    int32_t next;
  };
  struct Candidate {
    int32_t rank;
    int32_t left;
    TokenId result;
    bool operator>(const Candidate& other) const {
      return rank != other.rank ? rank > other.rank : left > other.left;
    }
  };
  const auto count = static_cast<int32_t>(symbols.size());
  std::vector<Links> links(count);
  std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
  const auto merge_at = [&](int32_t left) -> const Merge* {
    if (left < 0 || symbols[left] == kAbsorbed || links[left].next == count) return nullptr;
    return find_merge(symbols[left], symbols[links[left].next]);
  };
  const auto offer = [&](int32_t left) {
    if (const Merge* found = merge_at(left)) candidates.push({found->rank, left, found->result});
  };

  for (int32_t i = 0; i < count; ++i) {
    links[i] = {.previous = i - 1, .next = i + 1};
    offer(i);
  }
  while (!candidates.empty()) {
    const Candidate best = candidates.top();
    candidates.pop();
    const Merge* current = merge_at(best.left);
    if (current == nullptr || current->result != best.result) continue;
    const int32_t right = links[best.left].next;
    const int32_t after = links[right].next;
    symbols[best.left] = best.result;
    symbols[right] = kAbsorbed;
    links[best.left].next = after;
    if (after < count) links[after].previous = best.left;
    offer(links[best.left].previous);
    offer(best.left);
  }
  std::erase(symbols, kAbsorbed);
}

void Bpe::encode(std::string_view word, std::vector<int64_t>& ids) const {
  if (ignore_merges_) {
    const auto whole = vocabulary_.find(spelling_of(word));
    if (whole != vocabulary_.end()) return ids.push_back(whole->second);
  }
  std::vector<TokenId> symbols = ids_of_bytes(word);
  merge(symbols);
  ids.insert(ids.end(), symbols.begin(), symbols.end());
}

}  // namespace hearth::detail
