#include "models/tokenizer/pre_tokenizer.hpp"

#include "models/tokenizer/component.hpp"
#include "models/tokenizer/unicode.hpp"

namespace hearth::detail {
namespace {

/// GPT-2's expression, which ByteLevel implies.
constexpr const char* kByteLevelWords =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

void check_matcher(UErrorCode status) {
  TORCH_CHECK(U_SUCCESS(status), "ICU could not split the text: ", u_errorName(status));
}

}  // namespace

PreTokenizer::Step PreTokenizer::read_step(const Json& step) {
  const Json& type = step.at("type");
  if (type == "ByteLevel") {
    return {.regex = step.value("use_regex", true) ? compile_oniguruma(kByteLevelWords) : nullptr,
            .add_prefix_space = step.at("add_prefix_space").get<bool>()};
  }
  if (type == "Digits") {
    const bool individual = step.at("individual_digits").get<bool>();
    return {.regex = compile_icu(individual ? R"(\p{N})" : R"(\p{N}+)")};
  }
  check_supported(type == "Split", "pre-tokenizer", type);
  const Json& behavior = step.at("behavior");
  const bool isolated = behavior == "Isolated";
  check_supported(isolated || behavior == "Removed", "Split behavior", behavior);
  const bool invert = step.value("invert", false);
  const Json& pattern = step.at("pattern");
  return {.regex = pattern.contains("String")
                       ? compile_literal(pattern.at("String").get<std::string>())
                       : compile_oniguruma(pattern.at("Regex").get<std::string>()),
          .keep_matches = isolated || invert,
          .keep_gaps = isolated || !invert};
}

PreTokenizer::PreTokenizer(const Json& component) {
  bool on_bytes = false;
  for (const Json& step : steps_of(component, "pretokenizers")) {
    check_supported(!on_bytes, "pre-tokenizer after ByteLevel", step.at("type"));
    steps_.push_back(read_step(step));
    on_bytes = step.at("type") == "ByteLevel";
  }
  TORCH_CHECK(on_bytes, "BPE without the ByteLevel pre-tokenizer is not supported");
}

PreTokenizer::Splitter::Splitter(const PreTokenizer& owner, WordSink sink)
    : owner_(owner), sink_(std::move(sink)) {
  for (const Step& step : owner.steps_) {
    UErrorCode status = U_ZERO_ERROR;
    matchers_.emplace_back(step.regex ? step.regex->matcher(status) : nullptr);
    // A very long run can take more than the 8 MB that ICU allows for backtracking.
    if (matchers_.back()) matchers_.back()->setStackLimit(0, status);
    check_matcher(status);
  }
}

void PreTokenizer::Splitter::split(std::string_view text) {
  const icu::UnicodeString wide = to_utf16(text);
  apply(0, {wide.getBuffer(), static_cast<size_t>(wide.length())});
}

void PreTokenizer::Splitter::apply(size_t step, std::u16string_view piece) {
  if (piece.empty()) return;
  if (step == matchers_.size()) return sink_(piece);
  const Step& rule = owner_.steps_[step];
  std::u16string spaced;
  if (rule.add_prefix_space && !piece.starts_with(u' ')) piece = spaced.append(u" ").append(piece);
  if (!rule.regex) return apply(step + 1, piece);

  const icu::UnicodeString view = alias_of(piece);
  icu::RegexMatcher& matcher = matchers_[step]->reset(view);
  UErrorCode status = U_ZERO_ERROR;
  size_t done = 0;
  while (matcher.find(status)) {
    const size_t start = matcher.start(status);
    if (rule.keep_gaps) apply(step + 1, piece.substr(done, start - done));
    done = matcher.end(status);
    if (rule.keep_matches) apply(step + 1, piece.substr(start, done - start));
  }
  check_matcher(status);
  if (rule.keep_gaps) apply(step + 1, piece.substr(done));
}

}  // namespace hearth::detail
