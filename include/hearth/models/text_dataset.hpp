// A file of plain text or of examples, as rows to train on and rows that are held out.
#pragma once

#include <hearth/models/packed_rows.hpp>
#include <hearth/models/tokenizer.hpp>

#include <set>

namespace hearth::models {

/// How a file of training text is laid out.
enum class TextFormat : std::uint8_t {
  /// JSON Lines if the name ends in .json, .jsonl or .ndjson, or if the text or most of its lines
  /// begin as a JSON object does.
  Auto,
  /// One long text, which is cut into rows.
  Plain,
  /// An object on each line, with a "prompt" and a "completion", or with a "text".
  JsonLines,
};

/// Says how a text is cut into rows, and how much of it is held out.
struct TextDatasetOptions {
  int64_t context = 512;                 ///< The most tokens in a row.
  TextFormat format = TextFormat::Auto;  ///< Set it where `Auto` takes the file for the wrong kind.
  /// The token that is added to each example. JSON Lines need one.
  std::optional<int64_t> end_id = std::nullopt;
  /// The share of the tokens of a plain text, or of the examples, that is held out from the end.
  double validation_share = 0.1;
  /// A bound on that, so that evaluation stays short. At least one example is held out.
  int64_t max_validation_tokens = 4096;
  /// With this, all of that file is the held-out data, and all of the other is trained on.
  std::optional<std::filesystem::path> validation_file = std::nullopt;
  std::string encoding = {};  ///< The encoding of both files, as in `ReadTextOptions`.
};

/// What became of the examples in a file of JSON Lines.
struct ExampleReport {
  int64_t used = 0;   ///< The number of examples that were not left out.
  int64_t empty = 0;  ///< This many are left out, since they hold no text.
  /// This many have no completion. They are used, and teach the model to answer nothing.
  int64_t empty_completions = 0;
  int64_t split = 0;  ///< This many are a "text" that takes several rows.
  /// The lines that are left out, since a prompt and its completion do not fit a row.
  std::vector<int64_t> too_long = {};
  int64_t needed_context = 0;               ///< The `context` that the longest of those needs.
  std::set<std::string> ignored_keys = {};  ///< The keys in the file's objects that were not read.
};

/// A tokenized text, in two parts.
struct TextDataset {
  PackedRows training = {};    ///< The rows to train on.
  PackedRows validation = {};  ///< The rows that are held out, for evaluation.
  /// What became of the file's examples. It has no value for plain text.
  std::optional<ExampleReport> examples = std::nullopt;
  /// The same for the examples of `validation_file`, if there is one.
  std::optional<ExampleReport> validation_examples = std::nullopt;
  /// The number of held-out examples that have a copy in `training`. Those without one are held out
  /// first.
  int64_t repeated_examples = 0;
};

/// Reads and tokenizes a file. Each example, and each row of a plain text, begins with what the
/// tokenizer puts before a text, such as a BOS token. A prompt and its completion are encoded
/// apart, as they are in generation, and only the completion and the end token are targets. An
/// error names the file and the line.
HEARTH_API TextDataset read_text_dataset(const std::filesystem::path& path,
                                         const Tokenizer& tokenizer,
                                         const TextDatasetOptions& options = {});

/// Does the same for a text in memory. `name` stands for the file's.
HEARTH_API TextDataset make_text_dataset(std::string_view text, const std::string& name,
                                         const Tokenizer& tokenizer,
                                         const TextDatasetOptions& options = {});

}  // namespace hearth::models
