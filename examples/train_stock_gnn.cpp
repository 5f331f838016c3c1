// Predicts each stock's next return from its own last returns and those of correlated stocks. It
// shows GATConv with edge weights, and claims nothing about profit.
#include <fmt/format.h>
#include <hearth/hearth.hpp>
#include <nlohmann/json.hpp>

#include <chrono>

#include "common/data_flags.hpp"
#include "common/hardware_flags.hpp"
#include "common/program.hpp"
#include "common/progress.hpp"
#include "stocks/panel.hpp"

namespace {

using example::Panel;

constexpr int64_t kWindow = 5;
constexpr int64_t kBatchDays = 32;
constexpr int64_t kHeads = 4;
constexpr int64_t kGraphChannels = 32;  ///< The channels of all heads together.

struct Arguments {
  hearth::HardwareConfig hardware;
  std::optional<std::string> data;
  hearth::data::MarketOptions market;
  uint64_t seed = 0;
  int64_t epochs = 20;
  int64_t neighbours = 5;
  bool json = false;
};

class Network : public torch::nn::Module {
 public:
  Network(const hearth::HardwareManager& hw, const Panel& panel,
          const example::CorrelationGraph& graph)
      : returns_(hw.prepare_data(panel.returns)),
        known_(hw.prepare_data(panel.known)),
        windows_(returns_.clamp(-5, 5).unfold(0, kWindow, 1).contiguous()),
        edge_index_(hw.prepare_data(graph.edge_index)),
        edge_weight_(hw.prepare_data(graph.edge_weight)) {
    head_->weight.data().mul_(0.1);  // It starts close to predicting no change.
    head_->bias.data().zero_();
  }

  /// The mean squared error on these days, each predicted from the days before it.
  at::Tensor loss(const at::Tensor& days) {
    const at::Tensor x = windows_.index_select(0, days - kWindow).flatten(0, 1);
    at::Tensor heard =
        conv_->forward_weighted(x, graph_for(days.numel()), edge_weight_.repeat({days.numel()}));
    at::elu_(heard);  // In place, its backward needs no exponential.
    // One linear layer on `heard` and `x` side by side, without a copy that joins them.
    const std::vector<at::Tensor> weights =
        hidden_->weight.split_with_sizes({kGraphChannels, kWindow}, 1);
    const at::Tensor own_part = hearth::mixed_linear(x, weights[1], hidden_->bias);
    const at::Tensor guess = head_(hearth::mixed_linear(heard, weights[0], own_part).relu_());
    return error(guess.view({days.numel(), -1}), days);
  }

  [[nodiscard]] at::Tensor error(const at::Tensor& guess, const at::Tensor& days) const {
    const at::Tensor known = known_.index_select(0, days);
    const at::Tensor squares = (guess - returns_.index_select(0, days)).square();
    return (squares * known).sum() / known.sum().clamp_min(1);
  }

 private:
  /// One copy of the graph for each day, planned once for each number of days.
  const hearth::Graph& graph_for(int64_t days) {
    if (!graphs_.contains(days)) {
      const int64_t stocks = returns_.size(1);
      const at::Tensor firsts = at::arange(days, edge_index_.options()).unsqueeze(1) * stocks;
      graphs_.try_emplace(days, (edge_index_.unsqueeze(1) + firsts).flatten(1), days * stocks);
    }
    return graphs_.at(days);
  }

  at::Tensor returns_;
  at::Tensor known_;
  at::Tensor windows_;  ///< [first day, stock, day of the window]
  at::Tensor edge_index_;
  at::Tensor edge_weight_;
  std::map<int64_t, hearth::Graph> graphs_;
  hearth::nn::GATConv conv_ = register_module(
      "conv",
      hearth::nn::GATConv(
          hearth::nn::GATConvOptions(kWindow, kGraphChannels / kHeads).heads(kHeads).dropout(0.1)));
  torch::nn::Linear hidden_ =
      register_module("hidden", torch::nn::Linear(kGraphChannels + kWindow, 32));
  torch::nn::Linear head_ = register_module("head", torch::nn::Linear(32, 1));
};

Panel load(const Arguments& a) {
  const auto market = a.data ? hearth::data::read_bars(*a.data, a.market)
                             : hearth::data::MarketData{example::generated_stocks()};
  Panel panel(market.series);
  TORCH_CHECK(panel.stocks() >= 2, a.data.value_or(""), ": ", panel.stocks(), " symbol(s) have ",
              Panel::kFewestReturns, " returns in the training period; a graph needs at least 2");
  std::cerr << market.report.text();
  if (!a.data) std::cerr << "No --data was given, so this trains on generated stocks.\n";
  if (!panel.left_out.empty())
    std::cerr << "Too little history, so left out: " << c10::Join(", ", panel.left_out) << '\n';
  std::cerr << panel.stocks() << " stocks over " << panel.days() << " days\n";
  return panel;
}

void train(const Arguments& a) {
  const Panel panel = load(a);
  const example::CorrelationGraph graph(panel, a.neighbours);
  hearth::HardwareManager hw(a.hardware);
  at::manual_seed(a.seed);
  Network model(hw, panel, graph);
  hw.prepare_model(model);
  hearth::FusedAdamW optimizer(model.parameters(), 2e-3);
  hearth::TrainStep step(hw, model, optimizer, {.clip_norm = 1});

  const at::Tensor validation_days =
      hw.prepare_data(at::arange(panel.validation_start, panel.test_start));
  const at::Tensor test_days = hw.prepare_data(at::arange(panel.test_start, panel.days()));
  const hearth::ShardedSampler sampler(panel.validation_start - kWindow,
                                       {.global_batch_size = kBatchDays, .seed = a.seed});
  double validation_loss = INFINITY;
  double test_loss = NAN;
  example::ProgressBar bar("epoch", a.epochs);
  const auto start = std::chrono::steady_clock::now();
  for (int64_t epoch = 1; epoch <= a.epochs; ++epoch) {
    while (step.steps() < epoch * sampler.steps_per_epoch()) {
      step([&] { return model.loss(hw.prepare_data(sampler.indices(step.steps()) + kWindow)); });
    }
    // In full precision, as the baseline's loss is.
    const hearth::EvalGuard evaluating(step, {.precision = hearth::Precision::FP32});
    const auto loss = model.loss(validation_days).item<double>();
    if (loss < validation_loss) {  // The test days choose nothing.
      validation_loss = loss;
      test_loss = model.loss(test_days).item<double>();
    }
    bar.update(epoch, [&] { return fmt::format("validation loss {:.4f}", loss); });
  }
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  bar.finish();

  const auto baseline_loss = model.error(at::zeros({}), test_days).item<double>();
  (a.json ? std::cerr : std::cout) << fmt::format(
      "Test loss {:.4f}, against {:.4f} for predicting no change: {} is better.\n", test_loss,
      baseline_loss, test_loss < baseline_loss ? "the model" : "no change");
  if (!a.json) return;
  std::cout << nlohmann::ordered_json{{"test_loss", test_loss},
                                      {"baseline_loss", baseline_loss},
                                      {"validation_loss", validation_loss},
                                      {"stocks", panel.stocks()},
                                      {"edges", graph.edge_weight.numel()},
                                      {"generated_data", !a.data},
                                      {"epoch_ms", took.count() / static_cast<double>(a.epochs)}}
            << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  Arguments a;
  return example::run_program(
      "train_stock_gnn", "Trains a graph attention network on correlated stocks.", argc, argv,
      [&](CLI::App& app) {
        const CLI::Range positive(int64_t{1}, int64_t{1'000'000});
        app.add_option(
            "--data", a.data,
            "A folder with a file of bars for each stock; without it they are generated");
        example::add_market_flags(app, a.market);
        app.add_option("--seed", a.seed, "Of the weights and the batches");
        app.add_option("--epochs", a.epochs, "The one with the lowest validation loss is tested")
            ->check(positive);
        app.add_option("--neighbours", a.neighbours, "Of each stock")->check(positive);
        example::add_hardware_flags(app, a.hardware);
        app.add_flag("--json", a.json, "End with one JSON object on standard output");
        app.callback([&] { train(a); });
      });
}
