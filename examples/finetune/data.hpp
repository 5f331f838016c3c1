// Reads --text for a model, and says what became of it.
#pragma once

#include <fmt/ranges.h>
#include <hearth/models/text_file.hpp>
#include <nlohmann/json.hpp>

#include "common/generated_text.hpp"
#include "model.hpp"

namespace example::finetune {

using hearth::models::TextDataset;
using hearth::models::Tokenizer;

/// The `eos_token` of the folder's tokenizer_config.json, which is a string or an object with one.
inline std::optional<int64_t> tokenizer_end_id(const Tokenizer& tokenizer, const Arguments& a) {
  const auto path = tokenizer_file(a, "tokenizer_config.json");
  if (!exists(path)) return std::nullopt;
  auto config = nlohmann::json::parse(hearth::models::read_text(path), nullptr, false);
  TORCH_CHECK(config.is_object(), path.string(), ": this is not a JSON object");
  nlohmann::json token = config["eos_token"];
  if (token.is_object()) token = nlohmann::json(token["content"]);
  return token.is_string() ? tokenizer.token_id(token.get<std::string>()) : std::nullopt;
}

/// The token to end each example with. Unless --end-token says otherwise, generation stops at it.
inline std::optional<int64_t> end_id(const CausalLM& model, const Tokenizer& tokenizer,
                                     const Arguments& a) {
  if (a.end_token) {
    const std::vector<int64_t> ids = tokenizer.encode(*a.end_token, /*add_special_tokens=*/false);
    TORCH_CHECK(ids.size() == 1, "--end-token ", *a.end_token, " is ", ids.size(),
                " tokens to this model; expected one");
    return ids.front();
  }
  const std::vector<int64_t>& stops = model->config().eos_ids;
  const std::optional<int64_t> own = tokenizer_end_id(tokenizer, a);
  return stops.empty() || std::ranges::count(stops, own) > 0 ? own : stops.front();
}

inline int64_t context_of(const CausalLM& model, const Arguments& a) {
  return a.context.value_or(std::min(kDefaultContext, model->config().max_positions));
}

inline void check_in_vocabulary(int64_t id, const CausalLM& model, const Arguments& a) {
  TORCH_CHECK(id < model->config().vocab_size, a.model, ": its tokenizer gives the id ", id,
              ", but its model has only ", model->config().vocab_size, " tokens");
}

inline TextDataset read_data(const CausalLM& model, const Tokenizer& tokenizer,
                             const Arguments& a) {
  hearth::models::TextDatasetOptions options = a.data;
  options.context = context_of(model, a);
  options.end_id = end_id(model, tokenizer, a);
  TextDataset data =
      a.text ? read_text_dataset(*a.text, tokenizer, options)
             : make_text_dataset(generated_text(), "the generated text", tokenizer, options);
  check_in_vocabulary(std::max(data.training.largest_id(), data.validation.largest_id()), model, a);
  return data;
}

inline void describe_examples(const std::string& file, const hearth::models::ExampleReport& report,
                              std::ostream& notes) {
  constexpr size_t kLinesShown = 5;
  notes << file << ": " << report.used << " example(s)\n";
  if (const std::span lines(report.too_long); !lines.empty()) {
    notes << fmt::format(
        "{}: left out {} example(s) longer than the context, on line(s) {}{}. --context {} fits "
        "all.\n",
        file, lines.size(), fmt::join(lines.first(std::min(lines.size(), kLinesShown)), ", "),
        lines.size() > kLinesShown ? " and more" : "", report.needed_context);
  }
  if (report.empty > 0) notes << file << ": left out " << report.empty << " empty example(s)\n";
  if (report.empty_completions > 0) {
    notes << file << ": " << report.empty_completions
          << " completion(s) are empty, which teaches the model to answer nothing\n";
  }
  if (report.split > 0) notes << file << ": " << report.split << " text(s) take several rows\n";
  if (!report.ignored_keys.empty())
    notes << fmt::format("{}: ignored the key(s) {}\n", file, fmt::join(report.ignored_keys, ", "));
}

inline void describe_data(const TextDataset& data, const CausalLM& model, const Arguments& a,
                          std::ostream& notes) {
  if (!a.text)
    notes << "No --text was given, so this trains on generated sentences. --steps 0 only "
             "generates.\n";
  if (data.examples) describe_examples(*a.text, *data.examples, notes);
  if (data.validation_examples)
    describe_examples(a.data.validation_file->string(), *data.validation_examples, notes);
  if (a.data.validation_file == a.text && a.text)
    notes << "--validation-text is --text, so nothing is held out.\n";
  if (data.repeated_examples > 0) {
    notes << data.repeated_examples
          << " held-out example(s) have a copy in the training data, so the validation loss will "
             "be too low.\n";
  }
  if (context_of(model, a) > model->config().max_positions) {
    notes << "--context is more than the " << model->config().max_positions
          << " tokens that this model was made for.\n";
  }
  notes << fmt::format("{} target tokens in {} row(s) of up to {}, and {} held out\n",
                       data.training.target_count(), data.training.size(), context_of(model, a),
                       data.validation.target_count());
  if (a.steps > 0 && data.training.size() < a.batch)
    notes << "That is fewer rows than --batch, so each step takes all of them.\n";
}

}  // namespace example::finetune
