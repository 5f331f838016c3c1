// A Temporal Fusion Transformer, which predicts three quantiles of each of the next returns.
#pragma once

#include <hearth/runtime/autocast.hpp>
#include <torch/nn/modules/rnn.h>

#include "cli/workloads/market.hpp"
#include "cli/workloads/tft_layers.hpp"
#include "cli/workloads/workload.hpp"

namespace hearth::workloads {

class Tft final : public Workload {
 public:
  static constexpr int64_t kHorizon = 4;

  explicit Tft(const Market& market) : market_(market), context_(market.context(32)) {
    to(market.features.device());
  }

  [[nodiscard]] int64_t context() const { return context_; }

  /// [B, horizon, 3], for stretches of rows. Of the last `kHorizon` it sees only the calendar.
  at::Tensor predict(const at::Tensor& rows) {
    const at::Tensor past = past_(observed(rows));
    const at::Tensor future = future_(market_.calendar.index({rows.slice(1, context_)}));
    at::Tensor local;
    {
      const AutocastGuard full(rows.device().type(),
                               Precision::FP32);  // Few CPUs have a half LSTM.
      const auto [encoded, state] = encoder_(past);
      local = at::cat({encoded, std::get<0>(decoder_(future, state))}, 1);
    }
    local = after_lstm_(local, at::cat({past, future}, 1));
    const at::Tensor enriched = enrichment_(local);
    const at::Tensor attended =
        after_attention_(attention_(enriched, kHorizon), enriched.slice(1, context_));
    return head_(last_(position_wise_(attended), local.slice(1, context_))).to(at::kFloat);
  }

  /// The mean weight of each past variable: the features, then the calendar.
  at::Tensor importance(const at::Tensor& rows) {
    return past_->weights(past_->embed(observed(rows))).flatten(0, 1).mean(0);
  }

  [[nodiscard]] at::Tensor truth(const at::Tensor& rows) const {
    return market_.returns().index({rows.slice(1, context_)}).unsqueeze(2);
  }

  at::Tensor loss(int64_t batch) override {
    const at::Tensor rows = market_.training_stretches(batch, context_ + kHorizon);
    return quantile_loss(predict(rows), truth(rows));
  }

  std::optional<Score> score() override {
    const at::Tensor rows = market_.test_stretches(context_, kHorizon);
    std::vector<at::Tensor> guesses = rows.split(64);
    for (at::Tensor& part : guesses) part = predict(part);
    const at::Tensor usual = market_.returns()
                                 .slice(0, 0, std::min<int64_t>(market_.split, 1 << 24))
                                 .quantile(quantiles_);
    return Score{"quantile loss", quantile_loss(at::cat(guesses), truth(rows)).item<double>(),
                 "constant quantiles", quantile_loss(usual, truth(rows)).item<double>()};
  }

 private:
  [[nodiscard]] at::Tensor observed(const at::Tensor& rows) const {
    const at::Tensor past = rows.slice(1, 0, context_);
    return at::cat({market_.features.index({past}), market_.calendar.index({past})}, 2);
  }

  [[nodiscard]] at::Tensor quantile_loss(const at::Tensor& guess, const at::Tensor& real) const {
    const at::Tensor error = real - guess;
    return at::maximum(quantiles_ * error, (quantiles_ - 1) * error).mean();
  }

  torch::nn::LSTM lstm(const char* name) {
    return register_module(
        name, torch::nn::LSTM(torch::nn::LSTMOptions(tft::kWidth, tft::kWidth).batch_first(true)));
  }

  Market market_;
  int64_t context_;
  at::Tensor quantiles_ = register_buffer("quantiles", at::tensor({0.1F, 0.5F, 0.9F}));
  tft::VariableSelection past_ =
      register_module("past", tft::VariableSelection(Market::kFeatures + Market::kCalendar));
  tft::VariableSelection future_ =
      register_module("future", tft::VariableSelection(Market::kCalendar));
  torch::nn::LSTM encoder_ = lstm("encoder");
  torch::nn::LSTM decoder_ = lstm("decoder");
  tft::GatedSum after_lstm_ = register_module("after_lstm", tft::GatedSum());
  tft::Grn enrichment_ = register_module("enrichment", tft::Grn());
  tft::InterpretableAttention attention_ =
      register_module("attention", tft::InterpretableAttention());
  tft::GatedSum after_attention_ = register_module("after_attention", tft::GatedSum());
  tft::Grn position_wise_ = register_module("position_wise", tft::Grn());
  tft::GatedSum last_ = register_module("last", tft::GatedSum());
  torch::nn::Linear head_ = register_module("head", torch::nn::Linear(tft::kWidth, 3));
};

}  // namespace hearth::workloads
