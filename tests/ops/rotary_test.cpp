#include <hearth/ops/rotary.hpp>

#include "support/paths.hpp"

namespace hearth::testing {
namespace {

/// As complex numbers in float64, from the angles as float32 rounds them.
Tensor rotated_by_hand(const Tensor& x, RotaryPairs layout, const Tensor& frequencies,
                       const Tensor& positions, int64_t heads) {
  const int64_t pairs = frequencies.size(0);
  const Tensor index = at::arange(pairs, x.device());
  const Tensor first = layout == RotaryPairs::Halves ? index : 2 * index;
  const Tensor second = first + (layout == RotaryPairs::Halves ? pairs : 1);
  const Tensor angles = (positions.unsqueeze(-1).unsqueeze(-1) * frequencies).to(at::kDouble);
  const Tensor turned = at::complex(x.index_select(3, first), x.index_select(3, second)) *
                        at::polar(at::ones_like(angles), angles);
  const Tensor all =
      x.index_copy(3, first, at::real(turned)).index_copy(3, second, at::imag(turned));
  return at::cat({all.slice(2, 0, heads), x.slice(2, heads)}, 2);
}

class Rotary : public OnEveryPath {};
RUN_ON_EVERY_PATH(Rotary);

TEST_P(Rotary, MatchesComplexMultiplication) {
  struct Shape {
    int64_t heads;
    int64_t turned_heads;
    int64_t width;
    int64_t pairs;
  };
  constexpr int64_t kLength = 7;
  constexpr int64_t kOffset = 1'000'000;
  for (const auto dtype : {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble}) {
    for (const RotaryPairs layout : {RotaryPairs::Neighbors, RotaryPairs::Halves}) {
      for (const Shape s : {Shape{5, 4, 64, 32}, {1, 1, 6, 3}, {2, 2, 48, 8}, {3, 1, 150, 70}}) {
        if (!takes(dtype)) continue;
        SCOPED_TRACE(c10::str(dtype, " layout ", static_cast<int>(layout), " width ", s.width));
        const Tensor x = at::randn({2, s.heads, kLength, s.width}).to(dtype).transpose(1, 2);
        const Tensor frequencies =
            rotary_frequencies(2 * s.pairs, 1e4, {}, dtype == at::kDouble ? dtype : at::kFloat)
                .to(device());
        const Tensor positions = at::randint(-50, 50, {2, kLength}, at::kLong).to(device());
        const auto in = leaves({x}, device());
        const Tensor out = rotary_embedding(in[0], layout,
                                            {.positions = positions,
                                             .offset = kOffset,
                                             .heads = s.turned_heads,
                                             .frequencies = frequencies});
        expect_route("rotary_embedding");
        const auto wide = leaves({x}, device(), at::kDouble);
        const Tensor expected =
            rotated_by_hand(wide[0], layout, frequencies, positions + kOffset, s.turned_heads);
        expect_all_close(with_gradients({out}, in), with_gradients({expected}, wide),
                         dtype == at::kFloat ? 5e-7 : tolerance_for(dtype));
      }
    }
  }
}

TEST_P(Rotary, CountsPositionsFromTheOffsetAndTakesEmptyInput) {
  const Tensor x = at::randn({2, 5, 3, 8}, device());
  const Tensor positions = at::arange(3, 8, device());
  const Tensor expected = rotated_by_hand(x.to(at::kDouble), RotaryPairs::Halves,
                                          rotary_frequencies(8, 50).to(device()), positions, 3);
  EXPECT_TRUE(close(rotary_embedding(x, RotaryPairs::Halves, {.base = 50, .offset = 3}), expected));
  expect_route("rotary_embedding");
  EXPECT_TRUE(close(rotary_embedding(x, RotaryPairs::Halves, {.base = 50, .positions = positions}),
                    expected));
  const auto empty = leaves({at::randn({2, 0, 3, 8})}, device());
  const auto results = with_gradients({rotary_embedding(empty[0], RotaryPairs::Halves)}, empty);
  EXPECT_EQ(results.at(1).sizes(), empty[0].sizes());
}

TEST(RotaryOp, KeepsNothingOfItsInputForBackward) {
  Tensor x = at::randn({1, 4, 2, 8}).requires_grad_() * 2;
  const auto storage = x.storage().getWeakStorageImpl();
  const Tensor out = rotary_embedding(x, RotaryPairs::Halves);
  x = Tensor();
  EXPECT_TRUE(out.requires_grad());
  EXPECT_TRUE(storage.expired());
}

TEST(RotaryOp, LearnedFrequenciesGetTheirGradientOnTheCompositePath) {
  const Tensor x = at::randn({1, 4, 2, 8}, at::kDouble);
  const auto in = leaves({at::rand({4}, at::kDouble)}, at::kCPU);
  const Tensor out = rotary_embedding(x, RotaryPairs::Neighbors, {.frequencies = in[0]});
  EXPECT_EQ(last_path().path, Path::Composite);
  const Tensor expected = rotated_by_hand(x, RotaryPairs::Neighbors, in[0], at::arange(4), 2);
  expect_all_close(with_gradients({out}, in), with_gradients({expected}, in), 1e-11);
}

TEST(RotaryOp, Llama3ScalingStretchesOnlyTheLongWavelengths) {
  const Tensor plain = rotary_frequencies(128, 5e5);
  const Tensor ratio = plain / rotary_frequencies(128, 5e5, Llama3Scaling{});
  const Tensor wavelength = 2 * M_PI / plain;
  const Tensor blend = ((8192 / wavelength - 1) / 3).clamp(0, 1);
  EXPECT_TRUE(close(ratio, 1 / ((1 - blend) / 8 + blend)));
  EXPECT_FLOAT_EQ(ratio[0].item<float>(), 1);
  EXPECT_FLOAT_EQ(ratio[-1].item<float>(), 8);
}

TEST(RotaryOp, NamesWhatIsWrong) {
  const Tensor x = at::randn({2, 5, 3, 8});
  const auto rotate = [&](const RotaryOptions& options) {
    return rotary_embedding(x, RotaryPairs::Halves, options);
  };
  EXPECT_ERROR(rotary_embedding(x[0], RotaryPairs::Halves), "x has shape [5, 3, 8]");
  EXPECT_ERROR(rotary_embedding(x.slice(3, 1), RotaryPairs::Halves), "head size is 7");
  EXPECT_ERROR(rotate({.base = 0}), "base is 0");
  EXPECT_ERROR(rotate({.scaling = Llama3Scaling{.factor = 0}}), "factor 0");
  EXPECT_ERROR(rotate({.positions = at::arange(4)}), "positions has shape [4]");
  EXPECT_ERROR(rotate({.positions = at::rand({5})}), "positions has type Float");
  EXPECT_ERROR(rotate({.heads = 4}), "heads is 4");
  EXPECT_ERROR(rotate({.frequencies = at::rand({5})}), "frequencies has shape [5]");
  EXPECT_ERROR(rotate({.frequencies = at::rand({4}, at::kBFloat16)}), "half precision");
}

}  // namespace
}  // namespace hearth::testing
