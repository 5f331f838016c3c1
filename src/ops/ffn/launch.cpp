// The gated FFN's forward and backward, as products with kernels between them.
//
//   n = RMSNorm(x), or x      pre = n W_gate_upᵀ + b      h = activation(gate) * up
//   out = h W_downᵀ + b_down, plus x for a residual
#include <ATen/ops/constant_pad_nd.h>

#include "ops/ffn/ffn.hpp"
#include "ops/ffn/gate.hpp"
#include "ops/ffn/tiles.hpp"
#include "ops/gemm.hpp"
#include "ops/norm/norm.hpp"
#include "ops/product.hpp"

namespace hearth::detail {
namespace {

/// A dense matrix, with columns of zeros added if its rows do not end at a multiple of a pack.
Tensor with_aligned_rows(const Tensor& matrix) {
  const int64_t width = kernels::round_up(matrix.size(1), kPackBytes / matrix.element_size());
  return width == matrix.size(1) ? matrix
                                 : at::constant_pad_nd(matrix, {0, width - matrix.size(1)});
}

/// Whether the tiled product is used. It reads the weights in place, so they must stay in cache.
bool takes_tiled(const Ffn& call) {
  // Forward transposes the weights for it, which fewer tokens than this do not repay.
  constexpr int64_t kLeastTokens = 512;
  const bool fits = TiledProduct::takes_weight(call.w_down) && stays_in_cache(call.w_down);
  return fits && is_tiled(path_from(call.product_path), nullptr,
                          call.x.numel() >= kLeastTokens * call.w_down.size(0));
}

/// One direction of one call, with its dense operands and the buffers for its tiles.
class FfnPass {
 public:
  FfnPass(const Ffn& call, const KernelLaunch& launch)
      : call_(call),
        launch_(launch),
        tiled_(takes_tiled(call) ? TiledProduct::of(launch) : std::nullopt),
        gemm_(launch, path_from(call.product_path), call.x, call.w_gate_up),
        x_(as_rows(call.x)),
        w_gate_up_(as_rows(call.w_gate_up)),
        w_down_(as_rows(call.w_down)),
        tiles_(x_, w_down_, /*gemm_packs=*/!tiled_) {
    if (call.norm_weight.defined()) {
      norm_.emplace(launch, call.norm_weight, call.eps);
      n_buffer_ = tiles_.buffer(x_.size(1));
    }
    h_buffer_ = tiles_.buffer(w_down_.size(1));
  }

  /// `saved_pre` receives the pre-activations, unless it is undefined.
  void forward(const Tensor& out, const Tensor& saved_pre) const {
    const Tensor gate_up = transposed(w_gate_up_);
    const Tensor down = transposed(w_down_);
    const Tensor bias = dense(call_.b_gate_up, x_.scalar_type());
    const Tensor pre_buffer = saved_pre.defined() || call_.dual ? Tensor() : new_pre_buffer();
    tiles_.for_each([&](const Tile& tile) {
      const Tensor n = normalized(tile);
      const Tensor pre = saved_pre.defined() ? tile.of_all(saved_pre) : tile.of_buffer(pre_buffer);
      const Tensor h = tile.of_buffer(h_buffer_);
      if (call_.dual) {
        launch_dual_gemm(n, bias, pre, h);
      } else {
        multiply(pre, n, gate_up, bias);
        launch_gate(launch_, call_.activation, pre, h);
      }
      multiply(tile.of_all(out), h, down, call_.residual ? tile.of_all(x_) : call_.b_down);
      if (call_.residual && call_.b_down.defined()) tile.of_all(out).add_(call_.b_down);
    });
  }

  /// Writes the gradients that are defined in `grads`.
  void backward(const Tensor& grad_out, const Tensor& saved_pre, const Ffn& grads) const {
    const Tensor gate_up = saved_pre.defined() ? Tensor() : transposed(w_gate_up_);
    const Tensor pre_buffer = saved_pre.defined() ? Tensor() : new_pre_buffer();
    const Tensor grad_pre_buffer = new_pre_buffer();
    const Tensor grad_n_buffer = norm_ ? tiles_.buffer(x_.size(1)) : Tensor();
    const Tensor grad_x = as_rows(grads.x);
    Ffn sums;  // For each parameter, its gradient from each chunk of tiles.
    for (const auto parameter : kParameters)
      sums.*parameter = tiles_.partial_sums(grads.*parameter);

    tiles_.for_each([&](const Tile& tile) {
      const Tensor g = tile.of_all(grad_out);
      const Tensor n = normalized(tile);
      const Tensor pre = saved_pre.defined() ? tile.of_all(saved_pre) : tile.of_buffer(pre_buffer);
      if (!saved_pre.defined()) multiply(pre, n, gate_up, call_.b_gate_up);
      const Tensor h = tile.of_buffer(h_buffer_);
      const Tensor grad_pre = tile.of_buffer(grad_pre_buffer);
      // This puts the gradient of h into h's buffer. The gate reads it, and leaves h there.
      multiply(h, g, w_down_);
      launch_gate(launch_, call_.activation, pre, h, grad_pre);
      if (sums.w_gate_up.defined()) add_product(tile, sums.w_gate_up, grad_pre.t(), n);
      if (sums.w_down.defined()) add_product(tile, sums.w_down, g.t(), h);
      if (sums.b_gate_up.defined()) add_rows(tile, sums.b_gate_up, grad_pre);
      if (sums.b_down.defined()) add_rows(tile, sums.b_down, g);

      const Tensor through_residual = call_.residual ? g : Tensor();
      if (!norm_) {
        if (grad_x.defined()) multiply(tile.of_all(grad_x), grad_pre, w_gate_up_, through_residual);
      } else if (grad_x.defined() || sums.norm_weight.defined()) {
        const Tensor grad_n = tile.of_buffer(grad_n_buffer);
        multiply(grad_n, grad_pre, w_gate_up_);
        // The kernel always writes the gradient of x. If that is not wanted, n's buffer takes it.
        const Tensor grad_weight = norm_->backward(tile.of_all(x_), grad_n, through_residual,
                                                   grad_x.defined() ? tile.of_all(grad_x) : n);
        if (sums.norm_weight.defined()) tile.add(sums.norm_weight, grad_weight);
      }
    });
    for (const auto parameter : kParameters) tiles_.add_up(sums.*parameter, grads.*parameter);
  }

  static constexpr std::array kParameters{&Ffn::w_gate_up, &Ffn::w_down, &Ffn::norm_weight,
                                          &Ffn::b_gate_up, &Ffn::b_down};

 private:
  [[nodiscard]] Tensor new_pre_buffer() const { return tiles_.buffer(w_gate_up_.size(0)); }

  /// The transpose of a weight, as the right operand of `multiply`.
  [[nodiscard]] Tensor transposed(const Tensor& weight) const {
    return tiled_ ? weight.t().contiguous() : weight.t();
  }

  /// `out = a b + addend`. The addend may be undefined, a row, a matrix or `out` itself.
  void multiply(const Tensor& out, const Tensor& a, const Tensor& b,
                const Tensor& addend = {}) const {
    if (!tiled_) return gemm_.multiply(out, a, b, addend);
    if (addend.defined() && !addend.is_same(out)) out.copy_(addend);
    tiled_->multiply(Matrix::of(out), Matrix::of(a), Matrix::of(b),
                     addend.defined() ? Write::Add : Write::Replace);
  }

  [[nodiscard]] Tensor normalized(const Tile& tile) const {
    if (!norm_) return tile.of_all(x_);
    Tensor n = tile.of_buffer(n_buffer_);
    norm_->forward(tile.of_all(x_), n);
    return n;
  }

  void launch_dual_gemm(const Tensor& n, const Tensor& bias, const Tensor& pre,
                        const Tensor& h) const {
    const Tensor rows = with_aligned_rows(n);
    const Tensor weight = with_aligned_rows(w_gate_up_);
    launch_.kernels().dual_gemm->forward({.gate = gate_problem(call_.activation, pre, h),
                                          .width = rows.size(1),
                                          .tf32 = allows_tf32(),
                                          .x = read_pointer(rows),
                                          .weight = read_pointer(weight),
                                          .bias = read_pointer(bias)},
                                         launch_.stream());
  }

  /// Adds `a b` to the sum of the tile's chunk. Half-precision tiles are summed in float32.
  void add_product(const Tile& tile, const Tensor& sums, const Tensor& a, const Tensor& b) const {
    if (sums.scalar_type() == a.scalar_type()) {
      const Tensor total = sums[tile.chunk];
      multiply(total, a, b, tile.starts_chunk ? Tensor() : total);
    } else {
      tile.add(sums, a.mm(b));
    }
  }

  static void add_rows(const Tile& tile, const Tensor& sums, const Tensor& rows) {
    tile.add(sums, rows.sum(0, /*keepdim=*/false, sums.scalar_type()));
  }

  const Ffn& call_;
  const KernelLaunch& launch_;
  std::optional<TiledProduct> tiled_;
  Gemm gemm_;
  Tensor x_;
  Tensor w_gate_up_;
  Tensor w_down_;
  Tiles tiles_;
  std::optional<NormKernels> norm_;
  Tensor n_buffer_;
  Tensor h_buffer_;
};

/// The public op gives empty weights to the composite path.
bool has_work(const Ffn& call) { return call.x.numel() > 0 && call.w_down.numel() > 0; }

}  // namespace

bool Ffn::own_product_is_faster() const {
  return takes_tiled(*this) || Gemm::is_faster(x, w_gate_up);
}

Ffn::Results Ffn::empty_results(const at::TensorOptions& options) const {
  c10::SymInt tokens = 1;
  for (int64_t dim = 0; dim + 1 < x.dim(); ++dim) tokens *= x.sym_size(dim);
  return {.out = new_buffer(x.sym_sizes(), options),
          .pre = saves_pre ? new_buffer({tokens, w_gate_up.sym_size(0)}, options) : Tensor()};
}

Families Ffn::families() const {
  Families needed{Family::ffn};
  if (norm_weight.defined()) needed.push_back(Family::norm);
  if (dual) needed.push_back(Family::dual_gemm);
  return needed;
}

void Ffn::forward(const KernelLaunch& launch, const Results& results) const {
  if (has_work(*this)) FfnPass(*this, launch).forward(as_rows(results.out), results.pre);
}

Ffn Ffn::backward(const KernelLaunch& launch, const Backward<Ffn>& given) const {
  if (!has_work(*this)) return {};
  Ffn grads;
  if (given.wants(&Ffn::x)) grads.x = new_buffer(x.sym_sizes(), x.options());
  for (const auto member : FfnPass::kParameters) {
    if (!given.wants(member)) continue;
    const Tensor& parameter = this->*member;
    // A GPU makes a matrix's gradient in one product, which sums in float32 by itself.
    const bool in_one_product = parameter.dim() == 2 && is_gpu(x.device());
    const at::ScalarType type =
        in_one_product ? x.scalar_type() : accumulator_type(x.scalar_type());
    grads.*member = new_buffer(parameter.sym_sizes(), x.options().dtype(type));
  }
  FfnPass(*this, launch)
      .backward(as_rows(given.grad.out), dense(given.saved.pre, x.scalar_type()), grads);
  return grads;
}

}  // namespace hearth::detail
