// Trains the two-layer graph attention network of Veličković et al. (2018) for node classification.
#include <fmt/format.h>
#include <hearth/data/graph_files.hpp>
#include <hearth/hearth.hpp>
#include <nlohmann/json.hpp>

#include <chrono>

#include "common/data_flags.hpp"
#include "common/hardware_flags.hpp"
#include "common/program.hpp"
#include "common/progress.hpp"
#include "gnn/features.hpp"
#include "gnn/load_graph.hpp"

namespace {

using hearth::data::NodeDataset;

/// The defaults are the paper's, for Cora.
struct Arguments {
  hearth::HardwareConfig hardware;
  std::optional<std::string> data;
  hearth::data::NodeDatasetOptions reading;
  uint64_t seed = 0;
  int64_t epochs = 1000;
  int64_t patience = 100;
  int64_t heads = 8;
  int64_t hidden = 8;
  double dropout = 0.6;
  double learning_rate = 0.005;
  double weight_decay = 5e-4;
  bool raw_features = false;
  bool dense = false;
  bool report = false;
  bool json = false;
};

class NetworkImpl : public torch::nn::Module {
 public:
  NetworkImpl(const NodeDataset& data, const Arguments& a)
      : dropout_(a.dropout),
        first_(hearth::nn::GATConvOptions(data.features.size(1), a.hidden)
                   .heads(a.heads)
                   .dropout(a.dropout)),
        second_(hearth::nn::GATConvOptions(a.hidden * a.heads, data.num_classes)
                    .concat(false)
                    .dropout(a.dropout)) {
    register_module("first", first_);
    register_module("second", second_);
  }

  at::Tensor forward(const NodeDataset& data, const hearth::Graph& graph) {
    at::Tensor hidden = first_->forward(drop(data.features), graph, {}, data.edge_weight);
    at::elu_(hidden);  // In place, its backward needs no exponential.
    return second_->forward(drop(hidden), graph, {}, data.edge_weight);
  }

 private:
  [[nodiscard]] at::Tensor drop(const at::Tensor& x) const {
    return example::dropout(x, is_training() ? dropout_ : 0);
  }

  double dropout_;
  hearth::nn::GATConv first_;
  hearth::nn::GATConv second_;
};
TORCH_MODULE(Network);

at::Tensor loss_on(const at::Tensor& nodes, const at::Tensor& logits, const NodeDataset& data) {
  return at::cross_entropy_loss(logits.index_select(0, nodes), data.labels.index_select(0, nodes));
}

double accuracy_on(const at::Tensor& nodes, const at::Tensor& logits, const NodeDataset& data) {
  const at::Tensor right = logits.argmax(1).eq(data.labels).index_select(0, nodes);
  return right.sum().item<double>() / static_cast<double>(nodes.numel());
}

NodeDataset load(const Arguments& a) {
  NodeDataset data = example::load_graph(a.data, a.reading, std::cerr);
  data.features = data.features.to(at::kFloat);
  if (!a.raw_features) data.features = example::normalize_rows(data.features);
  if (a.dense) data.features = data.features.to_dense();
  return data;
}

struct Outcome {
  int64_t best_epoch = 0;
  double validation_loss = std::numeric_limits<double>::infinity();
  double validation_accuracy = 0;
  double test_accuracy = 0;
  std::vector<double> epoch_ms;      ///< Of the training step, without the evaluation.
  std::vector<double> first_losses;  ///< Of the first ten training steps.
};

/// The test accuracy is that of the epoch with the lowest validation loss.
Outcome fit(hearth::HardwareManager& hw, const NodeDataset& data, const Arguments& a) {
  const hearth::Graph graph(data.edge_index, data.num_nodes());
  Network network(data, a);
  hw.prepare_model(*network);
  hearth::FusedAdam optimizer(
      network->parameters(),
      torch::optim::AdamOptions(a.learning_rate).weight_decay(a.weight_decay));
  hearth::TrainStep step(hw, *network, optimizer);

  Outcome outcome;
  example::ProgressBar bar("epoch", a.epochs);
  for (int64_t epoch = 1; epoch <= a.epochs && epoch - outcome.best_epoch <= a.patience; ++epoch) {
    const auto start = std::chrono::steady_clock::now();
    const auto result = step([&] { return loss_on(data.train, network(data, graph), data); });
    hw.synchronize();
    const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
    outcome.epoch_ms.push_back(took.count());
    if (epoch <= 10) outcome.first_losses.push_back(result.loss.item<double>());

    const hearth::EvalGuard evaluating(step);
    const at::Tensor logits = network(data, graph);
    const auto loss = loss_on(data.validation, logits, data).item<double>();
    if (loss < outcome.validation_loss) {
      outcome.best_epoch = epoch;
      outcome.validation_loss = loss;
      outcome.validation_accuracy = accuracy_on(data.validation, logits, data);
      outcome.test_accuracy = accuracy_on(data.test, logits, data);
    }
    bar.update(epoch, [&] {
      return fmt::format("loss {:.3f}  validation {:.1f}%", result.loss.item<double>(),
                         100 * outcome.validation_accuracy);
    });
  }
  TORCH_CHECK(outcome.best_epoch > 0, "the validation loss was never finite; lower --lr");
  return outcome;
}

void train(const Arguments& a) {
  const NodeDataset data = load(a);
  hearth::HardwareManager hw(a.hardware);
  if (a.report) std::cerr << hearth::hardware_report(hw.hardware(), hw.settings());
  at::manual_seed(a.seed);
  Outcome outcome = fit(hw, hw.prepare_data(data), a);
  std::ranges::sort(outcome.epoch_ms);
  const double epoch_ms = outcome.epoch_ms[outcome.epoch_ms.size() / 2];
  const hearth::PathReport path = hearth::last_path();
  (a.json ? std::cerr : std::cout) << fmt::format(
      "Test accuracy {:.1f}% at epoch {} of {}; {:.2f} ms an epoch on the {} path ({})\n",
      100 * outcome.test_accuracy, outcome.best_epoch, outcome.epoch_ms.size(), epoch_ms,
      to_string(path.path), path.detail);
  if (!a.json) return;
  std::cout << nlohmann::ordered_json{{"test_accuracy", outcome.test_accuracy},
                                      {"validation_accuracy", outcome.validation_accuracy},
                                      {"validation_loss", outcome.validation_loss},
                                      {"first_losses", outcome.first_losses},
                                      {"epoch_ms", epoch_ms},
                                      {"epochs", outcome.epoch_ms.size()},
                                      {"best_epoch", outcome.best_epoch},
                                      {"generated_data", !a.data},
                                      {"device", hw.device().str()},
                                      {"precision", to_string(hw.precision())},
                                      {"path", to_string(path.path)}}
            << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  Arguments a;
  return example::run_program(
      "train_gat", "Trains a graph attention network to classify nodes.", argc, argv,
      [&](CLI::App& app) {
        const CLI::Range positive(int64_t{1}, int64_t{1'000'000'000});
        app.add_option_function<std::string>(
            "--data", [&](const std::string& folder) { a.data = folder; },
            "A folder with edges.csv, nodes.csv and features.mtx; without it a graph is generated");
        app.add_option("--seed", a.seed, "Of the weights and the dropout");
        app.add_option("--epochs", a.epochs, "At most this many")->check(positive);
        app.add_option("--patience", a.patience, "Epochs to wait for a lower validation loss")
            ->check(positive);
        app.add_option("--heads", a.heads, "In the first layer")->check(positive);
        app.add_option("--hidden", a.hidden, "Channels of each of those heads")->check(positive);
        app.add_option("--dropout", a.dropout, "On inputs and attention")
            ->check(CLI::Range(0.0, 1.0));
        app.add_option("--lr", a.learning_rate, "Adam's learning rate");
        app.add_option("--weight-decay", a.weight_decay, "The L2 penalty");
        app.add_flag("--raw-features", a.raw_features, "Don't normalise the rows of the features");
        app.add_flag("--dense", a.dense, "Hold sparse features as a dense matrix");
        example::add_graph_flags(app, a.reading);
        app.add_flag("--report", a.report, "First print the hardware report");
        example::add_hardware_flags(app, a.hardware);
        app.add_flag("--json", a.json, "End with one JSON object on standard output");
        app.callback([&] { train(a); });
      });
}
