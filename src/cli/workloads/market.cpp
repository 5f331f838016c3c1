#include "cli/workloads/market.hpp"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <numbers>

namespace hearth::workloads {
namespace {

constexpr int64_t kHour = 3'600'000'000'000;

at::Tensor on_circle(const at::Tensor& time, int64_t period) {
  const at::Tensor angle =
      time.remainder(period).to(at::kDouble) * (2 * std::numbers::pi / static_cast<double>(period));
  return at::stack({angle.sin(), angle.cos()}, 1);
}

}  // namespace

Market::Market(const data::BarSeries& bars, c10::Device device)
    : split((bars.close.numel() - 1) * 4 / 5) {
  TORCH_CHECK(bars.close.numel() >= kFewestBars, bars.symbol, " has ", bars.close.numel(),
              " bars; expected at least ", kFewestBars);
  const auto now = [](const at::Tensor& column) { return column.slice(0, 1); };
  const at::Tensor before = bars.close.slice(0, 0, -1);
  // A spread's price passes through zero, so what divides has a floor.
  const double typical = before.slice(0, 0, split).abs().mean().item<double>();
  const at::Tensor level = before.abs().clamp_min(std::max(typical / 10, 1e-12));
  const at::Tensor raw =
      at::stack({(now(bars.close) - before) / level, (now(bars.high) - now(bars.low)) / level,
                 (now(bars.close) - now(bars.open)) / level, bars.volume.log1p().diff()},
                1);
  const at::Tensor trained = raw.slice(0, 0, split);
  const at::Tensor centre = trained.mean(0);
  centre[0].zero_();  // so that a return of 0 still means no change
  features =
      ((raw - centre) / trained.std(0).clamp_min(1e-12)).clamp(-10, 10).to(at::kFloat).to(device);
  calendar =
      at::cat({on_circle(now(bars.time), 24 * kHour), on_circle(now(bars.time), 168 * kHour)}, 1)
          .to(at::kFloat)
          .to(device);
}

at::Tensor Market::training_stretches(int64_t count, int64_t length) const {
  const auto longs = features.options().dtype(at::kLong);
  return at::randint(split - length + 1, {count, 1}, longs) + at::arange(length, longs);
}

at::Tensor Market::test_stretches(int64_t past, int64_t future) const {
  const auto longs = features.options().dtype(at::kLong);
  const int64_t end = rows() - future + 1;
  return at::arange(split, end, (end - split - 1) / 2048 + 1, longs).unsqueeze(1) +
         at::arange(-past, future, longs);
}

data::BarSeries generated_bars() {
  constexpr int64_t kBars = 20'000;
  const at::Tensor noise =
      at::randn({4, kBars + 1}, at::make_generator<at::CPUGeneratorImpl>(1), at::kDouble);
  const at::Tensor prices = 100 * (0.002 * (noise[0] + 0.5 * noise[0].roll(1))).cumsum(0).exp();
  const at::Tensor open = prices.slice(0, 0, -1);
  const at::Tensor close = prices.slice(0, 1);
  const at::Tensor extra = noise.slice(1, 1).abs();
  return {"generated",
          at::arange(kBars, at::kLong) * kHour,
          open,
          open.maximum(close) * (1 + 0.001 * extra[1]),
          open.minimum(close) * (1 - 0.001 * extra[2]),
          close,
          (1000 * (1 + extra[3])).round()};
}

}  // namespace hearth::workloads
