#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/InferenceMode.h>
#include <hearth/models/generate.hpp>

#include "models/lm/token_id.hpp"
#include "train/mode_guard.hpp"

namespace hearth::models {
namespace {

/// The cache starts with room for so many new tokens at most, since a text may end early.
constexpr int64_t kFirstRoom = 256;

void check_generate_options(const GenerateOptions& options) {
  TORCH_CHECK(options.max_new_tokens >= 0, "generate: max_new_tokens is ", options.max_new_tokens,
              "; expected 0 or more");
  TORCH_CHECK(std::isfinite(options.temperature) && options.temperature >= 0,
              "generate: temperature is ", options.temperature, "; expected 0 or more");
  TORCH_CHECK(options.top_k >= 0, "generate: top_k is ", options.top_k, "; expected 0 or more");
  TORCH_CHECK(options.top_p > 0 && options.top_p <= 1, "generate: top_p is ", options.top_p,
              "; expected more than 0, and at most 1");
}

/// The places of the fewest largest `probabilities` whose sum reaches `top_p`.
at::Tensor nucleus_of(const at::Tensor& probabilities, double top_p) {
  // All below this floor sum to less than 1 - top_p, so only the others need sorting.
  const double floor = 0.5 * (1 - top_p) / static_cast<double>(probabilities.size(0));
  const at::Tensor likely = probabilities.ge(floor).nonzero().squeeze(1);
  const auto [sorted, order] = probabilities.index_select(0, likely).sort(0, /*descending=*/true);
  const int64_t short_of_it = sorted.cumsum(0).lt(top_p).sum().item<int64_t>();
  return likely.index_select(0, order.slice(0, 0, short_of_it + 1));
}

/// `logits` are [vocabulary], on the CPU, and the largest is 0.
int64_t sample(at::Tensor logits, const GenerateOptions& options,
               const std::optional<at::Generator>& generator) {
  at::Tensor ids = at::arange(logits.size(0), at::kLong);
  if (options.top_k > 0 && options.top_k < logits.size(0))
    std::tie(logits, ids) = logits.topk(options.top_k);
  at::Tensor probabilities = logits.to(at::kDouble).div(options.temperature).softmax(0);
  if (options.top_p < 1) {
    const at::Tensor kept = nucleus_of(probabilities, options.top_p);
    probabilities = probabilities.index_select(0, kept);
    ids = ids.index_select(0, kept);
  }
  return ids[probabilities.multinomial(1, false, generator).item<int64_t>()].item<int64_t>();
}

int64_t choose(const at::Tensor& logits, const GenerateOptions& options,
               const std::optional<at::Generator>& generator) {
  const auto [largest, likeliest] = logits.max(0);
  TORCH_CHECK(std::isfinite(largest.item<double>()), "generate: the model's logits hold ",
              largest.item<double>(), "; its weights may be damaged");
  if (options.temperature == 0) return likeliest.item<int64_t>();
  return sample(logits.cpu().to(at::kFloat) - largest.item<double>(), options, generator);
}

}  // namespace

std::vector<int64_t> generate(CausalLM& model, const std::vector<int64_t>& prompt,
                              const GenerateOptions& options) {
  check_generate_options(options);
  TORCH_CHECK(!prompt.empty(), "generate: the prompt is empty; expected at least one token");
  for (const int64_t id : prompt)
    detail::check_token_id("generate", id, model->config().vocab_size);
  const std::vector<int64_t> stop_ids = options.stop_ids.value_or(model->config().eos_ids);
  std::optional<at::Generator> generator;
  if (options.seed) generator = at::detail::createCPUGenerator(*options.seed);

  const detail::ModeGuard restore_mode(*model);
  model->eval();
  std::vector<nn::KVCache> cache =
      model->make_cache(std::ssize(prompt) + std::min(options.max_new_tokens, kFirstRoom));
  const auto token_after = [&](const std::vector<int64_t>& tokens) {
    const c10::InferenceMode no_autograd;
    const at::Tensor ids = at::tensor(tokens, at::kLong).to(model->embedding.device());
    return choose(model->forward_cached(ids.unsqueeze(0), cache).squeeze(0), options, generator);
  };

  std::vector<int64_t> text;
  while (std::ssize(text) < options.max_new_tokens) {
    const int64_t id = text.empty() ? token_after(prompt) : token_after({text.back()});
    if (std::ranges::count(stop_ids, id) > 0) break;
    text.push_back(id);
    if (options.on_token && !options.on_token(id)) break;
  }
  return text;
}

}  // namespace hearth::models
