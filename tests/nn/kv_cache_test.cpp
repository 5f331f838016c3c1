#include <hearth/nn/transformer_block.hpp>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

TEST(KVCache, PiecesGiveTheRowsOfTheWholePass) {
  at::manual_seed(0);
  nn::TransformerBlock block(nn::TransformerBlockOptions(32, 4, 48).key_heads(2).rotary(true));
  const Tensor x = at::randn({2, 100, 32});
  std::vector<int64_t> lengths{20, 1, 3, 16};
  lengths.resize(lengths.size() + 60, 1);
  for (const std::optional<int64_t> window : {std::optional<int64_t>(), {1}, {6}}) {
    nn::KVCache cache(4, window);
    std::vector<Tensor> rows;
    for (const Tensor& piece : x.split_with_sizes(lengths, 1))
      rows.push_back(block->forward_cached(piece, cache));
    const auto mask = window ? AttentionMask::window(*window - 1, 0) : AttentionMask::causal();
    EXPECT_TRUE(close(at::cat(rows, 1), block(x, mask)));
    EXPECT_EQ(cache.length(), 100);
    EXPECT_LE(cache.capacity(), window ? 20 + *window : 160);

    cache.clear();
    EXPECT_TRUE(close(block->forward_cached(x.slice(1, 0, 20), cache), rows[0]));
  }
}

TEST(KVCache, DoublesItsRoomAndRefusesAnotherBatch) {
  nn::KVCache cache(2);
  const Tensor token = at::ones({1, 2, 1, 4});
  std::vector<int64_t> capacities;
  for (int i = 0; i < 5; ++i) {
    cache.append(token, token);
    capacities.push_back(cache.capacity());
  }
  EXPECT_THAT(capacities, ::testing::ElementsAre(2, 2, 4, 4, 8));
  const Tensor two = at::ones({2, 2, 1, 4});
  EXPECT_ERROR(cache.append(two, two), "expected [1, 2, length, 4], as in the first call");
  EXPECT_ERROR(cache.append(token.to(at::kDouble), token), "keys are double");
  EXPECT_ERROR(nn::KVCache(0, 0), "window is 0");
}

}  // namespace
}  // namespace hearth::testing
