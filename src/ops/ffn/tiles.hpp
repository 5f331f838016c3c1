// How the FFN divides its tokens. On the CPU it takes a tile at a time, so that the norm, the gate
// and the residual find their data in cache. On a GPU all tokens are one tile.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/sum.h>

#include <bit>

#include "ops/ffn/ffn.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth::detail {

inline bool stays_in_cache(const Tensor& w_down) {
  return !is_gpu(w_down.device()) && w_down.scalar_type() == at::kFloat &&
         w_down.numel() <= int64_t{1} << 17;
}

struct Tile {
  int64_t first;
  int64_t rows;
  int64_t first_in_buffer;
  int64_t chunk;
  bool starts_chunk;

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
  /// A product that `packs` its operands needs larger tiles to pay for that.
  Tiles(const Tensor& x, const Tensor& w_down, bool packs)
      : options_(x.options()), tokens_(x.size(0)) {
    int64_t rows = is_gpu(x.device()) ? tokens_ : 2048;
    if (stays_in_cache(w_down)) {
      const int64_t chunks =
          std::max(std::clamp<int64_t>(tokens_ / 192, 1, 8), std::min<int64_t>(tokens_ / 1024, 64));
      chunks_ = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(chunks)));
      const int64_t row_floats = 2 * w_down.size(0) + 3 * w_down.size(1);
      rows = std::clamp<int64_t>((1 << 18) / row_floats, packs ? 768 : 288, rows);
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
