#include <ATen/ops/empty.h>
#include <hearth/train/sharded_sampler.hpp>

#include <bit>

namespace hearth {
namespace {

/// SplitMix64's step. Stored runs depend on the order that it gives, so it must never change.
uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15U;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31);
}

/// A permutation of [0, count): a Feistel network on enough bits, repeated until it lands in range.
uint64_t permuted(uint64_t index, uint64_t count, uint64_t key) {
  const int half = std::max((static_cast<int>(std::bit_width(count - 1)) + 1) / 2, 3);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    for (uint64_t round = 0; round < 6; ++round) {
      const uint64_t low = index & mask;
      index = (low << half) | (((index >> half) ^ mix(mix(key + round) ^ low)) & mask);
    }
  } while (index >= count);
  return index;
}

}  // namespace

ShardedSampler::ShardedSampler(int64_t samples, const ShardedSamplerOptions& options)
    : samples_(samples), options_(options) {
  TORCH_CHECK(samples >= 1 && options.global_batch_size >= 1, "ShardedSampler: there are ", samples,
              " samples and global_batch_size is ", options.global_batch_size,
              "; expected at least 1 each");
  TORCH_CHECK(options.rank >= 0 && options.rank < options.world_size, "ShardedSampler: rank is ",
              options.rank, "; expected 0 or more, and less than the world_size of ",
              options.world_size);
  TORCH_CHECK(steps_per_epoch() > 0, "ShardedSampler: drop_last leaves no batch of ",
              options.global_batch_size, " in ", samples, " samples");
}

int64_t ShardedSampler::steps_per_epoch() const {
  const bool short_batch = !options_.drop_last && samples_ % options_.global_batch_size != 0;
  return samples_ / options_.global_batch_size + static_cast<int64_t>(short_batch);
}

at::Tensor ShardedSampler::indices(int64_t step) const {
  TORCH_CHECK(step >= 0, "ShardedSampler: step is ", step, "; expected 0 or more");
  const uint64_t key = mix(mix(options_.seed) + step / steps_per_epoch());
  const int64_t start = step % steps_per_epoch() * options_.global_batch_size;
  const int64_t size = std::min(options_.global_batch_size, samples_ - start);
  const auto boundary = [&](int64_t rank) {
    return start + rank * (size / options_.world_size) + std::min(rank, size % options_.world_size);
  };
  const int64_t first = boundary(options_.rank);
  at::Tensor result = at::empty({boundary(options_.rank + 1) - first}, at::kLong);
  auto* out = result.mutable_data_ptr<int64_t>();
  for (int64_t i = 0; i < result.numel(); ++i) {
    out[i] =
        options_.shuffle ? static_cast<int64_t>(permuted(first + i, samples_, key)) : first + i;
  }
  return result;
}

}  // namespace hearth
