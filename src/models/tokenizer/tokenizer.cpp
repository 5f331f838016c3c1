// Encoding finds the added tokens, normalises the text between them, finds the added tokens that
// are matched after normalising, cuts the rest into words, and encodes each word.
#include <hearth/models/tokenizer.hpp>

#include "models/files.hpp"
#include "models/tokenizer/added_tokens.hpp"
#include "models/tokenizer/component.hpp"
#include "models/tokenizer/pre_tokenizer.hpp"
#include "models/tokenizer/unicode.hpp"

namespace hearth::models {
namespace {

using detail::check_supported;
using detail::field_or_null;
using detail::Json;
using detail::steps_of;

/// Whether the normalizer is NFC. The only other choice is none.
bool read_normalizer(const Json& component) {
  const std::vector<Json> steps = steps_of(component, "normalizers");
  for (const Json& step : steps)
    check_supported(step.at("type") == "NFC", "normalizer", step.at("type"));
  return !steps.empty();
}

void check_decoder(const Json& component) {
  const std::vector<Json> steps = steps_of(component, "decoders");
  for (const Json& step : steps)
    check_supported(step.at("type") == "ByteLevel", "decoder", step.at("type"));
  TORCH_CHECK(steps.size() == 1, "the tokenizer must have one ByteLevel decoder, and has ",
              steps.size());
}

/// The special tokens that the post-processor puts around a text.
struct Template {
  std::vector<int64_t> before;
  std::vector<int64_t> after;
};

Template read_template(const Json& step) {
  Template result;
  int texts = 0;
  for (const Json& piece : step.at("single")) {
    if (piece.contains("Sequence")) {
      ++texts;
      continue;
    }
    const auto name = piece.at("SpecialToken").at("id").get<std::string>();
    for (const Json& id : step.at("special_tokens").at(name).at("ids"))
      (texts == 0 ? result.before : result.after).push_back(detail::read_token_id(id));
  }
  TORCH_CHECK(texts == 1, "the post-processor's template must hold the text once");
  return result;
}

Template read_post_processor(const Json& component) {
  std::optional<Template> found;
  for (const Json& step : steps_of(component, "processors")) {
    const Json& type = step.at("type");
    if (type == "ByteLevel") continue;  // It changes only offsets.
    check_supported(type == "TemplateProcessing", "post-processor", type);
    check_supported(!found, "second post-processor", type);
    found = read_template(step);
  }
  return found.value_or(Template());
}

/// Appends the ids of words to a list. A word that came before is copied from there.
class WordEncoder {
 public:
  WordEncoder(const detail::Bpe& bpe, std::vector<int64_t>& ids) : bpe_(bpe), ids_(ids) {}

  void operator()(std::u16string_view word) {
    if (const auto known = seen_.find(word); known != seen_.end()) {
      for (size_t i = known->second.begin; i < known->second.end; ++i) ids_.push_back(ids_[i]);
      return;
    }
    std::string bytes;
    detail::alias_of(word).toUTF8String(bytes);
    const size_t begin = ids_.size();
    bpe_.encode(bytes, ids_);
    if (seen_.size() < kMostWords) seen_.emplace(word, Range{begin, ids_.size()});
  }

 private:
  static constexpr size_t kMostWords = size_t{1} << 18;

  struct Range {
    size_t begin;
    size_t end;
  };
  struct ViewHash : std::hash<std::u16string_view> {
    using is_transparent = void;
  };

  const detail::Bpe& bpe_;
  std::vector<int64_t>& ids_;
  std::unordered_map<std::u16string, Range, ViewHash, std::equal_to<>> seen_;
};

}  // namespace

struct __attribute__((visibility("hidden"))) Tokenizer::Impl {
  explicit Impl(const Json& file)
      : bpe(file.at("model")),
        pre_tokenizer(field_or_null(file, "pre_tokenizer")),
        nfc(read_normalizer(field_or_null(file, "normalizer"))) {
    check_decoder(field_or_null(file, "decoder"));
    Template around = read_post_processor(field_or_null(file, "post_processor"));
    ids_before = std::move(around.before);
    ids_after = std::move(around.after);
    for (const auto& [token, id] : bpe.vocabulary()) set_text(id, token, /*special=*/false);
    read_added_tokens(field_or_null(file, "added_tokens"));
  }

  void set_text(int64_t id, const std::string& token, bool special) {
    texts[id] = {detail::bytes_of_token(token), special};
    size = std::max(size, id + 1);
  }

  [[nodiscard]] std::optional<detail::TokenId> find_id(const std::string& token) const {
    for (const detail::Vocabulary* tokens : {&added_ids, &bpe.vocabulary()}) {
      if (const auto found = tokens->find(token); found != tokens->end()) return found->second;
    }
    return std::nullopt;
  }

  /// As in `tokenizers`, a new token takes the next free id, whichever id the file gives it.
  void read_added_tokens(const Json& list) {
    auto next_id = static_cast<detail::TokenId>(bpe.vocabulary().size());
    for (const Json& entry : list) {
      const auto content = entry.at("content").get<std::string>();
      if (content.empty()) continue;
      const detail::TokenId id = find_id(content).value_or(next_id);
      next_id = std::max(next_id, id + 1);
      added_ids.emplace(content, id);
      const bool normalized = entry.at("normalized").get<bool>();
      const std::string matched = normalized && nfc ? detail::to_nfc(content) : content;
      (normalized ? normalized_tokens : raw_tokens)
          .add(matched, {.id = id,
                         .single_word = entry.at("single_word").get<bool>(),
                         .lstrip = entry.at("lstrip").get<bool>(),
                         .rstrip = entry.at("rstrip").get<bool>()});
      set_text(id, matched, entry.at("special").get<bool>());
    }
  }

  [[nodiscard]] std::string_view bytes_of(int64_t id, bool skip_special) const {
    const auto found = texts.find(id);
    if (found == texts.end() || (skip_special && found->second.special)) return {};
    return found->second.bytes;
  }

  struct Text {
    std::string bytes;
    bool special;
  };

  detail::Bpe bpe;
  detail::PreTokenizer pre_tokenizer;
  bool nfc;
  std::vector<int64_t> ids_before;
  std::vector<int64_t> ids_after;
  detail::Vocabulary added_ids;
  detail::AddedTokens raw_tokens;
  detail::AddedTokens normalized_tokens;
  std::unordered_map<int64_t, Text> texts;
  int64_t size = 0;
};

Tokenizer Tokenizer::load(const std::filesystem::path& path) {
  std::error_code ignored;
  const auto file = std::filesystem::is_directory(path, ignored) ? path / "tokenizer.json" : path;
  const Json content = detail::read_json_object(file, detail::kLargestTokenizer);
  try {
    return Tokenizer(std::make_shared<const Impl>(content));
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, file.string(), ": ", error.what_without_backtrace());
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // It begins with its number, in brackets.
    TORCH_CHECK(false, file.string(),
                ": this is not a valid tokenizer:", message.substr(message.find(']') + 1));
  }
}

std::vector<int64_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  detail::check_utf8(text);
  std::vector<int64_t> ids;
  if (add_special_tokens) ids = impl_->ids_before;
  detail::PreTokenizer::Splitter words(impl_->pre_tokenizer, WordEncoder(impl_->bpe, ids));
  const auto encode_normalized = [&](std::string_view normalized) {
    impl_->normalized_tokens.split(normalized, ids,
                                   [&](std::string_view plain) { words.split(plain); });
  };
  impl_->raw_tokens.split(text, ids, [&](std::string_view raw) {
    impl_->nfc ? encode_normalized(detail::to_nfc(raw)) : encode_normalized(raw);
  });
  if (add_special_tokens) ids.insert(ids.end(), impl_->ids_after.begin(), impl_->ids_after.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const int64_t> ids, bool skip_special_tokens) const {
  std::string bytes;
  for (const int64_t id : ids) bytes += impl_->bytes_of(id, skip_special_tokens);
  return detail::replace_invalid_utf8(bytes);
}

std::optional<int64_t> Tokenizer::token_id(std::string_view token) const {
  return impl_->find_id(std::string(token));
}

int64_t Tokenizer::size() const { return impl_->size; }

std::string StreamDecoder::add(int64_t id) {
  pending_ += tokenizer_.impl_->bytes_of(id, skip_special_tokens_);
  const size_t finished = pending_.size() - detail::unfinished_utf8(pending_);
  std::string text = detail::replace_invalid_utf8(std::string_view(pending_).substr(0, finished));
  pending_.erase(0, finished);
  return text;
}

std::string StreamDecoder::finish() {
  return detail::replace_invalid_utf8(std::exchange(pending_, {}));
}

}  // namespace hearth::models
