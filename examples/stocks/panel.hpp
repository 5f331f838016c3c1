// The returns of many stocks on one calendar, and the graph of their correlations.
#pragma once

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <hearth/data/market_files.hpp>

namespace example {

/// Whether nearly each bar has a date to itself.
inline bool has_daily_bars(const hearth::data::BarSeries& stock) {
  return 10 * stock.date.diff().eq(0).sum().item<int64_t>() < stock.date.numel();
}

/// 70% of the days train, 15% validate and 15% test. Only training days set the scales.
struct Panel {
  static constexpr int64_t kFewestReturns = 30;

  /// Leaves out stocks with too few returns in the training period, or none that differ.
  explicit Panel(const std::vector<hearth::data::BarSeries>& stocks) {
    // Daily bars go by their own dates, since midnight is another moment in each zone.
    const bool daily = std::ranges::all_of(stocks, has_daily_bars);
    const auto times_of_returns = [daily](const hearth::data::BarSeries& stock) {
      return (daily ? stock.date : stock.time).slice(0, 1);
    };
    std::vector<at::Tensor> times{at::empty({0}, at::kLong)};
    for (const auto& stock : stocks) times.push_back(times_of_returns(stock));
    const at::Tensor days = std::get<0>(at::_unique(at::cat(times), /*sorted=*/true));
    validation_start = days.numel() * 70 / 100;
    test_start = days.numel() * 85 / 100;
    std::vector<at::Tensor> columns;
    for (const auto& stock : stocks) {
      const at::Tensor column = at::full({days.numel()}, NAN, at::kDouble);
      column.index_put_({at::searchsorted(days, times_of_returns(stock))},
                        stock.close.log().diff());
      const at::Tensor early = column.slice(0, 0, validation_start);
      const at::Tensor known_early = early.index({early.isfinite()});
      const double scale =
          known_early.numel() >= kFewestReturns ? known_early.std().item<double>() : 0;
      if (scale > 0) {
        columns.push_back((column / scale).to(at::kFloat));
      } else {
        left_out.push_back(stock.symbol);
      }
    }
    const at::Tensor all = columns.empty() ? at::empty({0, 0}) : at::stack(columns, 1);
    known = all.isfinite().to(at::kFloat);
    returns = all.nan_to_num(0, 0, 0);
  }

  [[nodiscard]] int64_t days() const { return returns.size(0); }
  [[nodiscard]] int64_t stocks() const { return returns.size(1); }

  at::Tensor returns;  ///< [days, stocks]: log returns, in standard deviations. 0 where unknown.
  at::Tensor known;    ///< 1 or 0.
  int64_t validation_start = 0;
  int64_t test_start = 0;
  std::vector<std::string> left_out;
};

struct CorrelationGraph {
  /// Each stock hears from those that moved most closely with or against it in the training period.
  CorrelationGraph(const Panel& panel, int64_t neighbours) {
    const at::Tensor known = panel.known.slice(0, 0, panel.validation_start);
    const at::Tensor returns = panel.returns.slice(0, 0, panel.validation_start);
    const at::Tensor centred = (returns - returns.sum(0) / known.sum(0)) * known;
    const at::Tensor spread = centred.square().t().mm(known);  // over the days that both have
    const at::Tensor correlation =
        centred.t().mm(centred) / (spread * spread.t()).sqrt().clamp_min(1e-12);
    const at::Tensor sources = std::get<1>(
        correlation.abs().fill_diagonal_(-1).topk(std::min(neighbours, panel.stocks() - 1), 1));
    const at::Tensor targets = at::arange(panel.stocks()).unsqueeze(1).expand_as(sources);
    edge_index = at::stack({sources.flatten(), targets.flatten()});
    edge_weight = correlation.gather(1, sources).flatten();
  }

  at::Tensor edge_index;
  at::Tensor edge_weight;  ///< The correlations.
};

/// Four sectors of six stocks, where a part of each sector's move comes a day late.
inline std::vector<hearth::data::BarSeries> generated_stocks() {
  constexpr int64_t kDays = 1200;
  const at::Tensor noise =
      at::randn({28, kDays}, at::make_generator<at::CPUGeneratorImpl>(1), at::kDouble);
  const at::Tensor date = at::arange(kDays, at::kLong);
  const at::Tensor time = date * 86'400'000'000'000;
  std::vector<hearth::data::BarSeries> stocks;
  for (int64_t i = 0; i < 24; ++i) {
    const at::Tensor sector = noise[24 + i / 6];
    const at::Tensor close =
        100 * (0.01 * (sector + 0.6 * sector.roll(1) + 1.5 * noise[i])).cumsum(0).exp();
    stocks.push_back(
        {"S" + std::to_string(i), time, close, close, close, close, at::zeros_like(close), date});
  }
  return stocks;
}

}  // namespace example
