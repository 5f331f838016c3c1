// Continues --prompt, and shows the text as it comes.
#pragma once

#include <hearth/train/eval_guard.hpp>

#include "common/run.hpp"
#include "data.hpp"

namespace example::finetune {

struct Continuation {
  std::string text = {};
  int64_t tokens = 0;
  double prompt_ms = 0;  ///< Until the first token.
  double token_ms = 0;   ///< The mean for each later one, or 0 if there was none.
};

/// With what the tokenizer adds, such as a BOS token, and with no chat template.
inline std::vector<int64_t> encode_prompt(const CausalLM& model, const Tokenizer& tokenizer,
                                          const Arguments& a) {
  if (a.generation.max_new_tokens == 0) return {};
  std::vector<int64_t> ids = tokenizer.encode(a.prompt);
  // As in training, a prompt that spells out its BOS gets no second one.
  if (const auto bare = tokenizer.encode(a.prompt, /*add_special_tokens=*/false);
      !bare.empty() && bare.front() == ids.front())
    ids = bare;
  TORCH_CHECK(!ids.empty(), "--prompt is empty, and this model has no token to begin a text with");
  check_in_vocabulary(std::ranges::max(ids), model, a);
  return ids;
}

/// Generation ends where the model's config says, and at the token that the examples end with.
inline void stop_at_end_token(CausalLM& model, const Tokenizer& tokenizer, const Arguments& a) {
  std::vector<int64_t> ids = model->config().eos_ids;
  const int64_t end = *end_id(model, tokenizer, a);
  if (std::ranges::count(ids, end) == 0) ids.push_back(end);
  model->set_eos_ids(std::move(ids));
}

inline Continuation continue_prompt(const hearth::HardwareManager& hw, CausalLM& model,
                                    const Tokenizer& tokenizer, const std::vector<int64_t>& prompt,
                                    const Arguments& a) {
  Continuation result;
  if (a.generation.max_new_tokens == 0) return result;
  std::ostream& out = a.json ? std::cerr : std::cout;
  hearth::models::StreamDecoder decoder(tokenizer);
  const auto show = [&](const std::string& piece) {
    result.text += piece;
    out << piece << std::flush;
  };
  const hearth::EvalGuard evaluating(hw, *model);
  out << a.prompt << std::flush;

  const auto start = Clock::now();
  hearth::models::GenerateOptions options = a.generation;
  options.seed = a.seed;
  options.on_token = [&](int64_t id) {
    if (result.tokens++ == 0) result.prompt_ms = milliseconds_since(start);
    show(decoder.add(id));
    return true;
  };
  hearth::models::generate(model, prompt, options);
  const double total_ms = milliseconds_since(start);
  if (result.tokens == 0) result.prompt_ms = total_ms;
  // A token that ends the text is computed too, though it is not shown.
  const int64_t computed = std::min(result.tokens + 1, options.max_new_tokens);
  if (computed > 1)
    result.token_ms = (total_ms - result.prompt_ms) / static_cast<double>(computed - 1);
  show(decoder.finish());
  out << '\n';
  return result;
}

}  // namespace example::finetune
