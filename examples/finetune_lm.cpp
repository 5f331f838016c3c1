// Fine-tunes a pretrained language model from a Hugging Face folder, in full or with LoRA.
#include "finetune/continuation.hpp"
#include "finetune/trainer.hpp"

namespace example::finetune {
namespace {

/// Everything that comes from the user's files and flags.
struct Inputs {
  Tokenizer tokenizer;
  CausalLM model;
  std::optional<TextDataset> data = {};  ///< No value if the run only generates.
  std::optional<Identity> identity = {};
  std::vector<int64_t> prompt = {};
};

/// Finds every mistake that it can, so that none ends a run after its training.
Inputs read_inputs(hearth::ProcessGroup& group, const Arguments& a) {
  TORCH_CHECK(std::filesystem::is_directory(a.model), a.model,
              ": --model must be a folder on this machine; `hf download NAME --local-dir DIR` "
              "fetches one");
  TORCH_CHECK(a.steps > 0 || (!a.checkpoint && !a.metrics),
              "--checkpoint and --metrics need --steps above 0");
  at::manual_seed(a.seed);
  CausalLM model = load_model(a);
  Inputs in{Tokenizer::load(tokenizer_file(a, "tokenizer.json")), model};
  if (a.text || a.steps > 0) in.data = read_data(model, in.tokenizer, a);
  in.prompt = encode_prompt(model, in.tokenizer, a);
  if (a.end_token || (in.data && in.data->examples)) stop_at_end_token(model, in.tokenizer, a);
  if (a.output && group.is_main()) check_output(model, a);
  if (a.checkpoint) {
    in.identity.emplace(model, *in.data, a).check(group, a.checkpoint_file());
    if (group.is_main()) hearth::check_writable(a.checkpoint_file());
  }
  return in;
}

Tuning tune(Replica& replica, Inputs& in, const Arguments& a, std::ostream& notes) {
  if (a.steps > 0) return Trainer(replica, *in.data, in.identity, a, notes).run();
  Tuning run;
  if (in.data) {
    run.initial_loss = run.validation_loss =
        replica.evaluate(in.data->validation, split_batch(replica.group, a).micro_batch);
  }
  return run;
}

void add_data_keys(nlohmann::ordered_json& report, const TextDataset& data) {
  report["training_tokens"] = data.training.target_count();
  report["validation_tokens"] = data.validation.target_count();
  report["rows"] = data.training.size();
  if (!data.examples) return;
  report["examples"] = data.examples->used;
  report["too_long_examples"] = data.examples->too_long.size();
}

/// Returns the signal that stopped the run, or 0.
int finetune(const Arguments& a) {
  hearth::ProcessGroup group(a.group);
  std::optional<hearth::FolderLock> lock;
  if (a.checkpoint) lock.emplace(*a.checkpoint, group);
  std::ostream notes(group.is_main() ? std::cerr.rdbuf() : nullptr);
  Inputs in = read_inputs(group, a);

  hearth::HardwareManager hw(a.hardware);
  hw.prepare_model(*in.model);
  if (!group.is_main()) at::manual_seed(a.seed + group.rank());  // for dropout
  const int64_t parameters = count_elements(in.model->parameters());
  const int64_t trainable = count_elements(in.model->trainable_parameters());
  if (in.data) describe_data(*in.data, in.model, a, notes);
  describe_output(a, notes);
  if (a.steps > 0) notes << "Training " << trainable << " of " << parameters << " parameters\n";

  Replica replica{group, hw, in.model};
  const Tuning run = tune(replica, in, a, notes);
  report_interruptions(group, run, a);
  if (run.stop_signal != 0) return run.stop_signal;
  TORCH_CHECK(std::isfinite(run.validation_loss), "the validation loss is not finite",
              a.steps > 0 ? "; lower --lr" : "");
  if (!group.is_main()) return 0;
  if (run.validation_loss > run.initial_loss)
    notes << "The validation loss rose. Lower --lr, or take fewer --steps.\n";
  if (a.output) write_output(in.model, a, notes);

  const Continuation generated = continue_prompt(hw, in.model, in.tokenizer, in.prompt, a);
  std::ostream& summary = a.json || !in.data ? std::cerr : std::cout;
  if (a.steps > 0) {
    summary << fmt::format("\nValidation loss {:.4f}, from {:.4f}; {:.0f} ms a step\n",
                           run.validation_loss, run.initial_loss, run.step_ms);
  } else if (in.data) {
    summary << fmt::format("\nValidation loss {:.4f}\n", run.validation_loss);
  }
  if (!a.json) return 0;

  using Json = nlohmann::ordered_json;
  Json report{{"initial_loss", in.data ? Json(run.initial_loss) : Json()},
              {"validation_loss", in.data ? Json(run.validation_loss) : Json()},
              {"step_ms", run.step_ms},
              {"trainable_parameters", trainable},
              {"parameters", parameters},
              {"generated", generated.text},
              {"generated_tokens", generated.tokens},
              {"prompt_ms", generated.prompt_ms},
              {"token_ms", generated.token_ms},
              {"world_size", group.world_size()},
              {"resumed_from_step", run.resumed_from_step},
              {"skipped_steps", run.skipped_steps},
              {"generated_data", in.data && !a.text},
              {"device", hw.device().str()},
              {"precision", to_string(hw.precision())}};
  if (in.data) add_data_keys(report, *in.data);
  std::cout << report << '\n';
  return 0;
}

}  // namespace
}  // namespace example::finetune

int main(int argc, char** argv) {
  example::finetune::Arguments a;
  return example::run_trainer(
      "finetune_lm", "Fine-tunes a pretrained language model, and continues a prompt with it.",
      argc, argv, [&](CLI::App& app) { add_options(app, a); },
      [&] { return example::finetune::finetune(a); });
}
