// Trains a character-level language model on a text file.
#include <fmt/format.h>
#include <hearth/data/characters.hpp>
#include <nlohmann/json.hpp>

#include "common/generated_text.hpp"
#include "lm/trainer.hpp"

namespace {

using example::Arguments;
using example::LanguageModel;

/// The mean loss over every character of `ids` but the first, in consecutive windows.
double loss_over(hearth::ProcessGroup& group, const hearth::HardwareManager& hw,
                 LanguageModel& model, const at::Tensor& ids, int64_t context, int64_t batch) {
  const int64_t targets = ids.numel() - 1;
  std::vector<at::Tensor> batches;
  if (targets >= context) batches = ids.unfold(0, context + 1, context).split(batch);
  if (targets % context != 0)
    batches.push_back(ids.slice(0, targets / context * context).unsqueeze(0));
  double total = 0;
  for (size_t i = group.rank(); i < batches.size(); i += group.world_size()) {
    const at::Tensor& rows = batches[i];
    total += model->loss(hw.prepare_data(rows)).item<double>() *
             static_cast<double>(rows.size(0) * (rows.size(1) - 1));
  }
  return group.reduce(total, hearth::Reduce::Sum) / static_cast<double>(targets);
}

std::string sample(const hearth::HardwareManager& hw, LanguageModel& model,
                   const hearth::data::Characters& text, const Arguments& a) {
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

/// Returns the signal that stopped the run, or 0.
int train(const Arguments& a) {
  hearth::ProcessGroup group(a.group);
  std::optional<hearth::FolderLock> lock;
  if (a.checkpoint) lock.emplace(*a.checkpoint, group);
  std::ostream notes(group.is_main() ? std::cerr.rdbuf() : nullptr);
  // A path that cannot be written should fail before the training.
  if (a.save_weights && group.is_main()) hearth::check_writable(*a.save_weights);
  if (!a.text) notes << "No --text was given, so this trains on generated sentences.\n";
  const auto text = a.text ? hearth::data::read_characters(*a.text, a.encoding)
                           : hearth::data::to_characters(example::generated_text());
  const int64_t length = text.ids.numel();
  const int64_t split = length * 9 / 10;
  TORCH_CHECK(split > a.shape.context && length - split >= 2, a.text.value_or("the generated text"),
              ": ", length, " characters are too few for a context of ", a.shape.context,
              " with a tenth held out");

  at::manual_seed(a.seed);
  LanguageModel model(std::ssize(text.alphabet), a.shape);
  if (a.load_weights) hearth::load_weights(*model, *a.load_weights);
  hearth::HardwareManager hw(a.hardware);
  hw.prepare_model(*model);
  int64_t parameters = 0;
  for (const at::Tensor& p : model->parameters()) parameters += p.numel();
  if (!group.is_main()) at::manual_seed(a.seed + group.rank());  // for dropout
  notes << length << " characters of " << text.alphabet.size() << " kinds, " << parameters
        << " parameters\n";
  const std::string identity =
      c10::str(a.shape.heads, ' ', a.seed, ' ', length, ' ', c10::Join("", text.alphabet));
  example::Trainer trainer(group, hw, model, text.ids.slice(0, 0, split), identity, a);
  const example::Training run = trainer.run();
  example::report_interruptions(group, run, a);
  if (run.stop_signal != 0) return run.stop_signal;
  if (a.save_weights && group.is_main()) hearth::save_weights(*model, *a.save_weights);

  const hearth::EvalGuard evaluating(hw, *model);
  const double loss =
      loss_over(group, hw, model, text.ids.slice(0, split), a.shape.context, run.micro_batch);
  trainer.log("validation/loss", loss);
  TORCH_CHECK(std::isfinite(loss), "the validation loss is not finite; lower --lr");
  if (!group.is_main()) return 0;
  (a.json ? std::cerr : std::cout)
      << sample(hw, model, text, a)
      << fmt::format("\n\nValidation loss {:.4f}; {:.1f} ms a step\n", loss, run.step_ms);
  if (!a.json) return 0;
  std::cout << nlohmann::ordered_json{{"validation_loss", loss},
                                      {"first_losses", run.first_losses},
                                      {"parameters", parameters},
                                      {"step_ms", run.step_ms},
                                      {"world_size", group.world_size()},
                                      {"resumed_from_step", run.resumed_from_step},
                                      {"skipped_steps", run.skipped_steps},
                                      {"micro_batch", run.micro_batch},
                                      {"peak_memory_bytes", hw.memory_stats().peak},
                                      {"vocabulary", text.alphabet.size()},
                                      {"generated_data", !a.text},
                                      {"device", hw.device().str()},
                                      {"precision", to_string(hw.precision())}}
            << '\n';
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  Arguments a;
  return example::run_trainer(
      "train_lm", "Trains a character-level transformer on a text.", argc, argv,
      [&](CLI::App& app) { example::add_options(app, a); }, [&] { return train(a); });
}
