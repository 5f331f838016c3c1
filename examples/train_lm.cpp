// Trains a character-level language model on a text file.
#include <hearth/hearth.hpp>
#include <nlohmann/json.hpp>
#include <torch/optim/adamw.h>

#include <chrono>
#include <numbers>

#include "characters.hpp"
#include "cli/hardware_flags.hpp"
#include "cli/program.hpp"
#include "cli/progress.hpp"
#include "language_model.hpp"

namespace {

using example::LanguageModel;
using hearth::cli::fixed;

/// The defaults are nanoGPT's for a CPU.
struct Arguments {
  hearth::HardwareConfig hardware;
  std::optional<std::string> text;
  example::ModelShape shape;
  uint64_t seed = 0;
  int64_t steps = 2000;
  int64_t batch = 12;
  int64_t warmup = 100;
  double learning_rate = 1e-3;
  int64_t sample = 300;
  bool json = false;
};

/// A linear warm-up, then a cosine down to a tenth.
double learning_rate_at(int64_t step, const Arguments& a) {
  if (step < a.warmup)
    return a.learning_rate * static_cast<double>(step + 1) / static_cast<double>(a.warmup + 1);
  const double done =
      static_cast<double>(step - a.warmup) / static_cast<double>(a.steps - a.warmup);
  return a.learning_rate * (0.55 + 0.45 * std::cos(std::numbers::pi * done));
}

/// Matrices decay, and the norms' weights don't.
std::vector<torch::optim::OptimizerParamGroup> parameter_groups(LanguageModel& model,
                                                                const Arguments& a) {
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const bool matrices : {true, false}) {
    std::vector<at::Tensor> members = model->parameters();
    std::erase_if(members, [&](const at::Tensor& p) { return (p.dim() >= 2) != matrices; });
    groups.emplace_back(members, std::make_unique<torch::optim::AdamWOptions>(
                                     torch::optim::AdamWOptions(a.learning_rate)
                                         .betas({0.9, 0.99})
                                         .weight_decay(matrices ? 0.1 : 0)));
  }
  return groups;
}

/// Returns the median milliseconds of a step.
double fit(hearth::HardwareManager& hw, LanguageModel& model, const at::Tensor& ids,
           const Arguments& a) {
  torch::optim::AdamW optimizer(parameter_groups(model, a));
  hearth::TrainStep step(hw, *model, optimizer, {.clip_norm = 1.0});
  const at::Tensor windows = ids.unfold(0, a.shape.context + 1, 1);
  std::vector<double> step_ms;
  hearth::cli::ProgressBar bar("step", a.steps);
  for (int64_t i = 0; i < a.steps; ++i) {
    const auto start = std::chrono::steady_clock::now();
    for (auto& group : optimizer.param_groups()) group.options().set_lr(learning_rate_at(i, a));
    const at::Tensor rows =
        hw.prepare_data(windows.index({at::randint(windows.size(0), {a.batch}, at::kLong)}));
    const hearth::StepResult result = step([&] { return model->loss(rows); });
    hw.synchronize();
    step_ms.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
            .count());
    bar.update(i + 1, [&] { return "loss " + fixed(result.loss.item<double>(), 3); });
  }
  std::ranges::sort(step_ms);
  return step_ms[step_ms.size() / 2];
}

/// The mean loss over every character of `ids` but the first, in consecutive windows.
double loss_over(const hearth::HardwareManager& hw, LanguageModel& model, const at::Tensor& ids,
                 const Arguments& a) {
  const int64_t context = a.shape.context;
  const int64_t targets = ids.numel() - 1;
  std::vector<at::Tensor> batches;
  if (targets >= context) batches = ids.unfold(0, context + 1, context).split(a.batch);
  if (targets % context != 0)
    batches.push_back(ids.slice(0, targets / context * context).unsqueeze(0));
  double total = 0;
  for (const at::Tensor& rows : batches) {
    total += model->loss(hw.prepare_data(rows)).item<double>() *
             static_cast<double>(rows.size(0) * (rows.size(1) - 1));
  }
  return total / static_cast<double>(targets);
}

std::string sample(const hearth::HardwareManager& hw, LanguageModel& model,
                   const example::Characters& text, const Arguments& a) {
  constexpr double kTemperature = 0.8;
  at::Tensor ids = hw.prepare_data(text.ids.slice(0, 0, 1).to(at::kLong).unsqueeze(0));
  std::string written;
  for (int64_t i = 0; i < a.sample; ++i) {
    const at::Tensor next =
        (model(ids).select(1, -1).to(at::kFloat) / kTemperature).softmax(1).multinomial(1);
    written += text.alphabet.at(next.item<int64_t>());
    ids = at::cat({ids, next}, 1).slice(1, -a.shape.context);
  }
  return written;
}

void train(const Arguments& a) {
  if (!a.text) std::cerr << "No --text was given, so this trains on generated sentences.\n";
  const example::Characters text(a.text ? example::read_text(*a.text) : example::generated_text());
  const int64_t length = text.ids.numel();
  const int64_t split = length * 9 / 10;
  TORCH_CHECK(split > a.shape.context && length - split >= 2, a.text.value_or("the generated text"),
              ": ", length, " characters are too few for a context of ", a.shape.context,
              " with a tenth held out");

  at::manual_seed(a.seed);
  LanguageModel model(std::ssize(text.alphabet), a.shape);
  hearth::HardwareManager hw(a.hardware);
  hw.prepare_model(*model);
  int64_t parameters = 0;
  for (const at::Tensor& p : model->parameters()) parameters += p.numel();
  std::cerr << length << " characters of " << text.alphabet.size() << " kinds, " << parameters
            << " parameters\n";
  const double step_ms = fit(hw, model, text.ids.slice(0, 0, split), a);

  model->eval();
  const torch::NoGradGuard no_grad;
  const auto autocast = hw.autocast();
  const double loss = loss_over(hw, model, text.ids.slice(0, split), a);
  TORCH_CHECK(std::isfinite(loss), "the validation loss is not finite; lower --lr");
  (a.json ? std::cerr : std::cout) << sample(hw, model, text, a) << "\n\nValidation loss "
                                   << fixed(loss, 4) << "; " << fixed(step_ms, 1) << " ms a step\n";
  if (!a.json) return;
  std::cout << nlohmann::ordered_json{{"validation_loss", loss},
                                      {"parameters", parameters},
                                      {"step_ms", step_ms},
                                      {"vocabulary", text.alphabet.size()},
                                      {"generated_data", !a.text},
                                      {"device", hw.device().str()},
                                      {"precision", to_string(hw.precision())}}
            << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  Arguments a;
  return hearth::cli::run_program(
      "train_lm", "Trains a character-level transformer on a text.", argc, argv,
      [&](CLI::App& app) {
        const CLI::Range positive(int64_t{1}, int64_t{1'000'000'000});
        const CLI::Range count(int64_t{0}, int64_t{1'000'000'000});
        app.add_option_function<std::string>(
            "--text", [&](const std::string& file) { a.text = file; },
            "A text file, whose last tenth is held out; without it one is generated");
        app.add_option("--seed", a.seed, "Of the weights, the batches and the sample");
        app.add_option("--steps", a.steps, "Of the optimizer")->check(positive);
        app.add_option("--batch", a.batch, "Sequences in a step")->check(positive);
        app.add_option("--context", a.shape.context, "Characters in a sequence")->check(positive);
        app.add_option("--window", a.shape.window, "Characters that each one attends to; 0 for all")
            ->check(count);
        app.add_option("--layers", a.shape.layers, "Transformer blocks")->check(positive);
        app.add_option("--heads", a.shape.heads, "Of attention")->check(positive);
        app.add_option("--width", a.shape.width, "Channels")->check(positive);
        app.add_option("--dropout", a.shape.dropout, "In each block")->check(CLI::Range(0.0, 1.0));
        app.add_option("--lr", a.learning_rate, "AdamW's peak learning rate")
            ->check(CLI::PositiveNumber);
        app.add_option("--warmup", a.warmup, "Steps to reach it")->check(count);
        app.add_option("--sample", a.sample, "Characters to generate at the end")->check(count);
        hearth::cli::add_hardware_flags(app, a.hardware);
        app.add_flag("--json", a.json, "End with one JSON object on standard output");
        app.callback([&] { train(a); });
      });
}
