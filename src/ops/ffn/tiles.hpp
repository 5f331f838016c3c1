// How the FFN divides its tokens. On the CPU it takes a tile at a time, so that the norm, the gate
// and the residual find their data in cache. On a GPU all tokens are one tile.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/sum.h>
#include <hearth/ops/detail/device_backend.hpp>

#include <bit>

#include "ops/support.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth::detail {

/// Whether all three weights fit a core's L2 cache, as float32 on the CPU.
inline bool stays_in_cache(const Tensor& w_down) {
  constexpr int64_t kMostValuesPerWeight = 1 << 17;
  return !is_gpu(w_down.device()) && w_down.scalar_type() == at::kFloat &&
         w_down.numel() <= kMostValuesPerWeight;
}

/// A run of tokens. A chunk is a run of tiles whose gradients of the parameters are summed
/// together.
struct Tile {
  int64_t first;
  int64_t rows;
  int64_t first_in_buffer;
  int64_t chunk;
  bool starts_chunk;

  /// This tile's rows of a matrix that has all tokens, and of a buffer from `Tiles::buffer`.
  [[nodiscard]] Tensor of_all(const Tensor& t) const { return t.narrow(0, first, rows); }
  [[nodiscard]] Tensor of_buffer(const Tensor& t) const {
    return t.defined() ? t.narrow(0, first_in_buffer, rows) : t;
  }
  void add(const Tensor& partial_sums, const Tensor& term) const {
    starts_chunk ? partial_sums[chunk].copy_(term) : partial_sums[chunk].add_(term);
  }
};

/// Where the weights stay in cache, each thread takes whole chunks of tiles, so that no tile moves
/// between cores. With more threads than chunks, they share each tile instead. A chunk has its own
/// sums and the chunks depend on the sizes alone, so both ways give the same bits.
class Tiles {
 public:
  /// A GEMM that packs its operands needs larger tiles to repay that.
  Tiles(const Tensor& x, const Tensor& w_down, bool gemm_packs)
      : options_(x.options()), tokens_(x.size(0)) {
    constexpr int64_t kMostRowsOnCpu = 2048;
    constexpr int64_t kFloatsInCache = 1 << 18;
    int64_t rows = is_gpu(x.device()) ? tokens_ : kMostRowsOnCpu;
    if (stays_in_cache(w_down)) {
      chunks_ = chunks_for(tokens_);
      // A token has a row of n and of out, two of pre and one of h.
      const int64_t floats_per_token = 2 * w_down.size(0) + 3 * w_down.size(1);
      const int64_t least_rows = gemm_packs ? 768 : 288;
      rows = std::clamp(kFloatsInCache / floats_per_token, least_rows, rows);
    }
    tiles_in_chunk_ = kernels::ceil_div(tokens_, chunks_ * rows);
    const int threads = kernels::cpu::thread_count();
    threads_ = chunks_ >= threads ? threads : 1;
  }

  /// Room for one tile of each thread.
  [[nodiscard]] Tensor buffer(int64_t width) const {
    return new_buffer({threads_ * most_rows(), width}, options_);
  }

  /// Room for each chunk's share of `total`, which may be undefined.
  [[nodiscard]] Tensor partial_sums(const Tensor& total) const {
    if (!total.defined()) return {};
    const Tensor one = total.unsqueeze(0);
    std::vector<c10::SymInt> sizes = one.sym_sizes().vec();
    sizes[0] = chunks_;
    return chunks_ == 1 ? one : new_buffer(sizes, total.options());
  }

  void add_up(const Tensor& partial_sums, Tensor total) const {
    if (total.defined() && chunks_ > 1) at::sum_out(total, partial_sums, 0);
  }

  template <class F>
  void for_each(const F& body) const {
    const auto run_chunk = [&](int64_t chunk, int thread) {
      for (int64_t i = 0; i < tiles_in_chunk_; ++i) {
        const int64_t tile = chunk * tiles_in_chunk_ + i;
        body(Tile{start(tile), start(tile + 1) - start(tile), thread * most_rows(), chunk, i == 0});
      }
    };
    if (threads_ == 1) {
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) run_chunk(chunk, 0);
      return;
    }
    kernels::cpu::parallel_tasks(chunks_, [&](int64_t chunk, int thread) {
      // A copy of the caller's whole state could hold Python's hooks, and wait for its lock.
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      run_chunk(chunk, thread);
    });
  }

 private:
  /// A power of two, so that the usual thread counts divide it. Each chunk costs a copy of the
  /// parameters' gradients, so only the first few may be short.
  static int64_t chunks_for(int64_t tokens) {
    const int64_t short_chunks = std::clamp<int64_t>(tokens / 192, 1, 8);
    const int64_t long_chunks = std::min<int64_t>(tokens / 1024, 64);
    const auto most = static_cast<uint64_t>(std::max(short_chunks, long_chunks));
    return static_cast<int64_t>(std::bit_floor(most));
  }

  [[nodiscard]] int64_t count() const { return chunks_ * tiles_in_chunk_; }
  [[nodiscard]] int64_t start(int64_t tile) const { return tile * tokens_ / count(); }
  [[nodiscard]] int64_t most_rows() const { return kernels::ceil_div(tokens_, count()); }

  at::TensorOptions options_;
  int64_t tokens_;
  int64_t chunks_ = 1;
  int64_t tiles_in_chunk_ = 1;
  int64_t threads_ = 1;
};

}  // namespace hearth::detail
