// From a text to documents of token ids, and the choice of those that are held out.
#include <hearth/models/text_dataset.hpp>
#include <hearth/models/text_file.hpp>

#include <algorithm>
#include <map>
#include <numeric>

#include "models/dataset/json_lines.hpp"

namespace hearth::models {
namespace {

using Documents = std::vector<TokenDocument>;

/// An input and its target.
constexpr int64_t kFewestTokens = 2;

/// One file as token ids.
struct Corpus {
  std::string name;
  std::vector<int64_t> plain = {};
  Documents examples = {};  ///< A long "text" gives several.
  std::optional<ExampleReport> report = std::nullopt;
};

/// What the tokenizer's template puts before a text.
std::vector<int64_t> leading_ids(const Tokenizer& tokenizer) {
  const std::vector<int64_t> bare = tokenizer.encode("a", /*add_special_tokens=*/false);
  const std::vector<int64_t> whole = tokenizer.encode("a", /*add_special_tokens=*/true);
  return {whole.begin(), std::ranges::search(whole, bare).begin()};
}

/// Blank lines at a file's end are an editor's, and no part of the text.
std::string_view without_blank_end(std::string_view text) {
  const size_t last = text.find_last_not_of(" \t\n");
  if (last == std::string_view::npos) return {};
  const size_t line_end = text.find('\n', last);
  return line_end == std::string_view::npos ? text : text.substr(0, line_end + 1);
}

class CorpusEncoder {
 public:
  CorpusEncoder(const Tokenizer& tokenizer, const TextDatasetOptions& options)
      : tokenizer_(tokenizer), options_(options), leading_(leading_ids(tokenizer)) {
    TORCH_CHECK(options.context > std::ssize(leading_), "the context is ", options.context,
                "; expected at least ", leading_.size() + 1);
  }

  [[nodiscard]] Corpus encode(std::string_view text, const std::string& name) const {
    Corpus corpus{name};
    const bool json = options_.format == TextFormat::Auto
                          ? detail::looks_like_json(text, name)
                          : options_.format == TextFormat::JsonLines;
    if (!json) {
      corpus.plain = ids_of(without_blank_end(text));
      return corpus;
    }
    TORCH_CHECK(options_.end_id, name, ": its examples need an end-of-text token, and none is set");
    ExampleReport& report = corpus.report.emplace();
    report.ignored_keys = detail::read_examples(
        text, name, [&](const detail::TextExample& example) { add(example, corpus); });
    return corpus;
  }

  /// Cuts `ids` so that each but the first is a target once. With `fill`, the last document reaches
  /// back until it is full, so that no step trains on a few tokens.
  [[nodiscard]] Documents cut(std::span<const int64_t> ids, bool fill) const {
    const int64_t targets = std::ssize(ids) - 1;
    const int64_t room = options_.context - std::ssize(leading_);
    Documents documents;
    for (int64_t next = 0; next < targets; next += room) {
      const int64_t end = std::min(next + room, targets);
      const int64_t start = fill ? std::max<int64_t>(end - room, 0) : next;
      TokenDocument document{leading_, std::ssize(leading_) + 1};
      document.ids.insert(document.ids.end(), ids.begin() + start, ids.begin() + end + 1);
      documents.push_back(std::move(document));
    }
    return documents;
  }

 private:
  [[nodiscard]] std::vector<int64_t> ids_of(std::string_view text) const {
    return tokenizer_.encode(text, /*add_special_tokens=*/false);
  }

  /// Many chat templates write a line end after the end token.
  [[nodiscard]] std::vector<int64_t> without_space_after_end(std::vector<int64_t> ids) const {
    const auto after = std::find(ids.rbegin(), ids.rend(), options_.end_id).base();
    if (after != ids.begin() && without_blank_end(tokenizer_.decode({after, ids.end()})).empty())
      ids.erase(after, ids.end());
    return ids;
  }

  void add(const detail::TextExample& example, Corpus& corpus) const {
    ExampleReport& report = *corpus.report;
    std::vector<int64_t> ids = ids_of(example.prompt.value_or(""));
    const std::vector<int64_t> completion = without_space_after_end(ids_of(example.completion));
    int64_t prompt_length = std::ssize(ids);
    ids.insert(ids.end(), completion.begin(), completion.end());
    // A text that a chat template wrote may have its BOS and its end token already.
    if (ids.size() >= leading_.size() &&
        std::equal(leading_.begin(), leading_.end(), ids.begin())) {
      ids.erase(ids.begin(), ids.begin() + std::ssize(leading_));
      prompt_length = std::max<int64_t>(prompt_length - std::ssize(leading_), 0);
    }
    if (completion.empty() || completion.back() != options_.end_id || ids.empty())
      ids.push_back(*options_.end_id);
    if (std::ssize(ids) < kFewestTokens) {
      ++report.empty;
      return;
    }

    Documents documents = cut(ids, /*fill=*/false);
    if (documents.size() > 1 && example.prompt) {
      report.too_long.push_back(example.line);
      report.needed_context =
          std::max<int64_t>(report.needed_context, std::ssize(leading_) + std::ssize(ids) - 1);
      return;
    }
    if (documents.size() > 1) ++report.split;
    documents.front().first_target = std::max<int64_t>(std::ssize(leading_) + prompt_length, 1);
    if (completion.empty()) ++report.empty_completions;
    ++report.used;
    std::ranges::move(documents, std::back_inserter(corpus.examples));
  }

  const Tokenizer& tokenizer_;
  const TextDatasetOptions& options_;
  std::vector<int64_t> leading_;
};

/// Throws unless the corpus has so many parts: examples, or else runs of `kFewestTokens`.
void check_enough(const Corpus& corpus, int64_t parts, int64_t context) {
  const char* why = parts > 1 ? ", since some are held out" : "";
  if (!corpus.report) {
    TORCH_CHECK(std::ssize(corpus.plain) >= parts * kFewestTokens, corpus.name, ": it has ",
                corpus.plain.size(), " token(s); expected at least ", parts * kFewestTokens, why);
    return;
  }
  const ExampleReport& report = *corpus.report;
  if (std::ssize(corpus.examples) >= parts) return;
  TORCH_CHECK(report.too_long.empty(), corpus.name, ": ", report.too_long.size(),
              " example(s) do not fit a context of ", context, ", which leaves ", report.used,
              "; all fit a context of ", report.needed_context);
  TORCH_CHECK(false, corpus.name, ": it has ", report.used, " example(s); expected at least ",
              parts, why);
}

int64_t share_of_count(size_t count, double share) {
  return static_cast<int64_t>(static_cast<double>(count) * share);
}

Corpus hold_out_tokens(Corpus& corpus, const TextDatasetOptions& options) {
  const int64_t wanted = std::min(share_of_count(corpus.plain.size(), options.validation_share),
                                  options.max_validation_tokens);
  const int64_t count =
      std::clamp<int64_t>(wanted, kFewestTokens, std::ssize(corpus.plain) - kFewestTokens);
  Corpus held{corpus.name, {corpus.plain.end() - count, corpus.plain.end()}};
  corpus.plain.resize(corpus.plain.size() - count);
  return held;
}

using ExampleCounts =
    std::map<std::reference_wrapper<const TokenDocument>, int64_t, std::less<TokenDocument>>;

ExampleCounts count_copies(const Documents& examples) {
  ExampleCounts copies;
  for (const TokenDocument& example : examples) ++copies[example];
  return copies;
}

/// Takes the last examples, and passes over those with a copy for as long as there are others.
Corpus hold_out_examples(Corpus& corpus, const TextDatasetOptions& options) {
  Documents& examples = corpus.examples;
  std::vector<size_t> order(examples.size());
  std::iota(order.rbegin(), order.rend(), 0);
  const ExampleCounts copies = count_copies(examples);
  std::ranges::stable_partition(order, [&](size_t i) { return copies.at(examples[i]) == 1; });
  order.resize(std::max<int64_t>(share_of_count(examples.size(), options.validation_share), 1));

  Corpus held{corpus.name};
  int64_t tokens = 0;
  for (const size_t i : order) {
    tokens += std::ssize(examples[i].ids);
    if (tokens > options.max_validation_tokens && !held.examples.empty()) break;
    held.examples.push_back(std::exchange(examples[i], {}));
  }
  std::erase_if(examples, [](const TokenDocument& example) { return example.ids.empty(); });
  return held;
}

int64_t count_repeated(const Corpus& held, const Corpus& training) {
  const ExampleCounts trained = count_copies(training.examples);
  return std::ranges::count_if(
      held.examples, [&](const TokenDocument& example) { return trained.contains(example); });
}

}  // namespace

TextDataset make_text_dataset(std::string_view text, const std::string& name,
                              const Tokenizer& tokenizer, const TextDatasetOptions& options) {
  TORCH_CHECK(options.validation_share > 0 && options.validation_share < 1,
              "TextDatasetOptions: validation_share is ", options.validation_share,
              "; expected more than 0 and less than 1");
  const CorpusEncoder encoder(tokenizer, options);
  Corpus training = encoder.encode(text, name);
  check_enough(training, options.validation_file ? 1 : 2, options.context);
  Corpus held;
  if (const auto& file = options.validation_file) {
    held = encoder.encode(read_text(*file, {.encoding = options.encoding}), file->string());
    check_enough(held, 1, options.context);
  } else if (training.report) {
    held = hold_out_examples(training, options);
  } else {
    held = hold_out_tokens(training, options);
  }

  const auto pack = [&](Corpus& corpus, bool fill) {
    Documents documents = encoder.cut(corpus.plain, fill);
    std::ranges::move(corpus.examples, std::back_inserter(documents));
    return PackedRows(std::move(documents), options.context);
  };
  const int64_t repeated = count_repeated(held, training);
  return {.training = pack(training, /*fill=*/true),
          .validation = pack(held, /*fill=*/false),
          .examples = training.report,
          .validation_examples = held.report,
          .repeated_examples = repeated};
}

TextDataset read_text_dataset(const std::filesystem::path& path, const Tokenizer& tokenizer,
                              const TextDatasetOptions& options) {
  return make_text_dataset(read_text(path, {.encoding = options.encoding}), path.string(),
                           tokenizer, options);
}

}  // namespace hearth::models
