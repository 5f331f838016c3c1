// Trains a graph network of any of the five layers to classify nodes, on the whole graph or on
// sampled mini-batches.
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "gnn/load_graph.hpp"
#include "gnn/trainer.hpp"

namespace {

using example::Arguments;

void report(const example::Training& run, const example::Recipe& recipe,
            const hearth::HardwareManager& hw, const hearth::ProcessGroup& group, bool two_classes,
            const Arguments& a) {
  (a.json ? std::cerr : std::cout) << fmt::format(
      "Test accuracy {:.1f}%{} at epoch {} of {}; {:.1f} ms an epoch\n", 100 * run.test.accuracy,
      two_classes && !std::isnan(run.test.auc) ? fmt::format(" and ROC AUC {:.4f}", run.test.auc)
                                               : "",
      run.best_epoch, run.epochs, run.epoch_ms);
  if (!a.json) return;
  nlohmann::ordered_json result{{"test_accuracy", run.test.accuracy},
                                {"validation_accuracy", run.validation.accuracy},
                                {"validation_loss", run.validation.loss},
                                {"first_losses", run.first_losses},
                                {"epoch_ms", run.epoch_ms},
                                {"epochs", run.epochs},
                                {"best_epoch", run.best_epoch},
                                {"model", a.model},
                                {"layers", recipe.layers},
                                {"residual", recipe.residual},
                                {"world_size", group.world_size()},
                                {"resumed_from_step", run.resumed_from_step},
                                {"skipped_steps", run.skipped_steps},
                                {"generated_data", !a.data},
                                {"device", hw.device().str()},
                                {"precision", to_string(hw.precision())}};
  if (two_classes) {
    result["test_roc_auc"] = run.test.auc;
    result["validation_roc_auc"] = run.validation.auc;
  }
  std::cout << result << '\n';
}

/// Returns the signal that stopped the run, or 0.
int train(const Arguments& a) {
  example::check_arguments(a);
  hearth::ProcessGroup group(a.group);
  std::optional<hearth::FolderLock> lock;
  if (a.checkpoint) lock.emplace(*a.checkpoint, group);
  std::ostream notes(group.is_main() ? std::cerr.rdbuf() : nullptr);
  hearth::data::NodeDataset data = example::load_graph(a.data, a.reading, notes);
  const example::Recipe recipe = example::recipe_for(a, data);
  example::prepare_edge_weights(data, recipe, a, notes);
  notes << fmt::format("{}: {} {} of {} channels\n", a.model, recipe.layers,
                       recipe.residual ? "residual block(s)" : "plain layer(s)", recipe.hidden);

  at::manual_seed(a.seed);
  example::Network network(recipe, data.features.size(1), data.num_classes,
                           data.edge_weight.defined());
  hearth::HardwareManager hw(a.hardware);
  hw.prepare_model(*network);
  if (!group.is_main()) at::manual_seed(a.seed + group.rank());  // for dropout
  const example::Training run = example::Trainer(group, hw, network, data, recipe, a).run();
  example::report_interruptions(group, run, a);
  if (run.stop_signal != 0) return run.stop_signal;
  TORCH_CHECK(run.best_epoch > 0,
              "the validation loss was never finite; check the features, or lower --lr");
  TORCH_CHECK(std::isfinite(run.test.loss), "the test loss is not finite; check the features");
  if (group.is_main()) report(run, recipe, hw, group, data.num_classes == 2, a);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  Arguments a;
  return example::run_trainer(
      "train_gnn", "Trains a graph network to classify nodes.", argc, argv,
      [&](CLI::App& app) { example::add_options(app, a); }, [&] { return train(a); });
}
