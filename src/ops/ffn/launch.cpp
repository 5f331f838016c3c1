// The private FFN ops below autograd.
#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mm.h>
#include <torch/library.h>

#include "ops/ffn/ffn.hpp"
#include "ops/ffn/tiles.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth::detail {
namespace {

using kernels::ceil_div;

/// A dense matrix, with columns of zeros added if its rows do not end at a multiple of 16 bytes.
Tensor with_aligned_rows(const Tensor& matrix) {
  const int64_t width = kernels::round_up<int64_t>(matrix.size(1), 16 / matrix.element_size());
  return width == matrix.size(1) ? matrix
                                 : at::constant_pad_nd(matrix, {0, width - matrix.size(1)});
}

/// The matrix products of one call.
class Products {
 public:
  Products(const KernelLaunch& launch, const FfnArguments& a) {
    // LibTorch's GEMM packs both operands for each call, which weights that stay in cache do not
    // repay, so they go through the register-tile product. Forward transposes them for it, which
    // takes enough tokens.
    const Tensor& w = a.w_down;
    if (stays_in_cache(w) && w.size(0) % kernels::cpu::kProductColumns == 0 &&
        w.size(1) % kernels::cpu::kProductColumns == 0 && a.x.numel() >= 512 * w.size(0)) {
      multiply_ = launch.kernels().multiply;
    }
  }

  [[nodiscard]] bool packs() const { return multiply_ == nullptr; }

  /// The transpose of a weight, as the right operand of `run`.
  [[nodiscard]] Tensor transposed(const Tensor& weight) const {
    return multiply_ != nullptr ? weight.t().contiguous() : weight.t();
  }

  /// `out = a b + addend`. The addend may be undefined, a row, a matrix or `out` itself.
  void run(Tensor out, const Tensor& a, const Tensor& b, const Tensor& addend = {}) const {
    if (multiply_ == nullptr) {
      addend.defined() ? at::addmm_out(out, addend, a, b) : at::mm_out(out, a, b);
      return;
    }
    if (addend.defined() && !addend.is_same(out)) out.copy_(addend);
    const bool alone = kernels::cpu::thread_count() == 1;
    const int64_t rows = alone ? 384 : 96;
    const int64_t columns = alone ? out.size(1) : 128;
    const kernels::cpu::Product<float> whole{out.size(0),
                                             out.size(1),
                                             a.size(1),
                                             a.const_data_ptr<float>(),
                                             a.stride(0),
                                             a.stride(1),
                                             b.const_data_ptr<float>(),
                                             b.stride(0),
                                             out.mutable_data_ptr<float>(),
                                             out.stride(0),
                                             addend.defined()};
    const int64_t across = ceil_div(whole.columns, columns);
    kernels::cpu::parallel_tasks(ceil_div(whole.rows, rows) * across, [&](int64_t task, int) {
      const int64_t row = task / across * rows;
      const int64_t column = task % across * columns;
      kernels::cpu::Product<float> part = whole;
      part.rows = std::min(rows, whole.rows - row);
      part.columns = std::min(columns, whole.columns - column);
      part.a += row * whole.a_row;
      part.b += column;
      part.c += row * whole.c_row + column;
      multiply_(part);
    });
  }

 private:
  decltype(kernels::KernelSet::multiply) multiply_ = nullptr;
};

/// One call's dense operands and tile buffers.
class Ffn {
 public:
  Ffn(const FfnArguments& a, int64_t path)
      : a_(a),
        launch_(static_cast<Path>(path), a.x.device()),
        products_(launch_, a),
        x_(as_rows(a.x)),
        w_gate_up_(as_rows(a.w_gate_up)),
        w_down_(as_rows(a.w_down)),
        norm_weight_(dense(a.norm_weight, accumulator_type(x_.scalar_type()))),
        tiles_(x_, w_down_, products_.packs()),
        normalized_(norm_weight_.defined() ? tiles_.buffer(x_.size(1)) : Tensor()),
        hidden_(tiles_.buffer(w_down_.size(1))) {}

  /// `saved` receives the pre-activations, unless it is undefined.
  void forward(const Tensor& out, const Tensor& saved, bool dual) const {
    const Tensor gate_up = products_.transposed(w_gate_up_);
    const Tensor down = products_.transposed(w_down_);
    const Tensor bias = dense(a_.b_gate_up, x_.scalar_type());
    const Tensor own_pre = saved.defined() || dual ? Tensor() : tiles_.buffer(w_gate_up_.size(0));
    tiles_.for_each([&](const Tile& tile) {
      const Tensor n = normalize(tile);
      const Tensor pre = saved.defined() ? tile.of_all(saved) : tile.of_buffer(own_pre);
      const Tensor h = tile.of_buffer(hidden_);
      if (dual) {
        const Tensor rows = with_aligned_rows(n);
        const Tensor weight = with_aligned_rows(w_gate_up_);
        launch_.kernels().ffn->dual_product(
            {gate(pre, h), rows.size(1), allows_tf32(), read_pointer(rows), read_pointer(weight),
             read_pointer(bias)},
            launch_.stream());
      } else {
        products_.run(pre, n, gate_up, bias);
        launch_.kernels().ffn->gate(gate(pre, h), launch_.stream());
      }
      products_.run(tile.of_all(out), h, down, a_.residual ? tile.of_all(x_) : a_.b_down);
      if (a_.residual && a_.b_down.defined()) tile.of_all(out).add_(a_.b_down);
    });
  }

  /// Writes the gradients that are defined.
  void backward(const Tensor& grad_out, const Tensor& saved,
                const std::vector<Tensor>& grads) const {
    const Tensor gate_up = saved.defined() ? Tensor() : products_.transposed(w_gate_up_);
    const Tensor own_pre = saved.defined() ? Tensor() : tiles_.buffer(w_gate_up_.size(0));
    const Tensor grad_pre = tiles_.buffer(w_gate_up_.size(0));
    const Tensor grad_n = norm_weight_.defined() ? tiles_.buffer(x_.size(1)) : Tensor();
    std::array<Tensor, 6> sums;
    for (size_t i = 1; i < sums.size(); ++i) sums.at(i) = tiles_.partial_sums(grads[i]);
    tiles_.for_each([&](const Tile& tile) {
      const Tensor g = tile.of_all(grad_out);
      const Tensor n = normalize(tile);
      const Tensor pre = saved.defined() ? tile.of_all(saved) : tile.of_buffer(own_pre);
      if (!saved.defined()) products_.run(pre, n, gate_up, a_.b_gate_up);
      const Tensor h = tile.of_buffer(hidden_);
      const Tensor g_pre = tile.of_buffer(grad_pre);
      products_.run(h, g, w_down_);
      launch_.kernels().ffn->gate(gate(pre, h, g_pre), launch_.stream());
      if (sums[1].defined()) add_product(tile, sums[1], g_pre.t(), n);
      if (sums[2].defined()) add_product(tile, sums[2], g.t(), h);
      if (sums[4].defined()) tile.add(sums[4], g_pre.sum(0, false, sums[4].scalar_type()));
      if (sums[5].defined()) tile.add(sums[5], g.sum(0, false, sums[5].scalar_type()));
      const Tensor skip = a_.residual ? g : Tensor();
      if (!norm_weight_.defined()) {
        if (grads[0].defined()) products_.run(tile.of_all(grads[0]), g_pre, w_gate_up_, skip);
      } else if (grads[0].defined() || grads[3].defined()) {
        products_.run(tile.of_buffer(grad_n), g_pre, w_gate_up_);
        // Where x needs no gradient, n's buffer takes it.
        const Tensor weight = launch_norm_backward(launch_, tile.of_all(x_), norm_weight_, a_.eps,
                                                   tile.of_buffer(grad_n), skip,
                                                   grads[0].defined() ? tile.of_all(grads[0]) : n);
        if (sums[3].defined()) tile.add(sums[3], weight);
      }
    });
    for (size_t i = 1; i < sums.size(); ++i) tiles_.add_up(sums.at(i), grads[i]);
  }

 private:
  [[nodiscard]] Tensor normalize(const Tile& tile) const {
    if (!norm_weight_.defined()) return tile.of_all(x_);
    Tensor n = tile.of_buffer(normalized_);
    launch_norm(launch_, tile.of_all(x_), norm_weight_, a_.eps, n);
    return n;
  }

  [[nodiscard]] kernels::ffn::Gate gate(const Tensor& pre, const Tensor& h,
                                        const Tensor& grad_pre = {}) const {
    return {kernel_type(h.scalar_type()),
            h.size(0),
            h.size(1),
            static_cast<kernels::ffn::Activation>(a_.activation),
            const_cast<void*>(read_pointer(pre)),
            write_pointer(h),
            write_pointer(grad_pre)};
  }

  /// Half-precision tiles are summed in float32.
  void add_product(const Tile& tile, const Tensor& sums, const Tensor& a, const Tensor& b) const {
    if (sums.scalar_type() == a.scalar_type()) {
      const Tensor total = sums[tile.chunk];
      products_.run(total, a, b, tile.starts_chunk ? Tensor() : total);
    } else {
      tile.add(sums, a.mm(b));
    }
  }

  const FfnArguments& a_;
  KernelLaunch launch_;
  Products products_;
  Tensor x_;
  Tensor w_gate_up_;
  Tensor w_down_;
  Tensor norm_weight_;
  Tiles tiles_;
  Tensor normalized_;
  Tensor hidden_;
};

c10::SymInt tokens_in(const Tensor& x) {
  c10::SymInt tokens = 1;
  for (int64_t dim = 0; dim + 1 < x.dim(); ++dim) tokens *= x.sym_size(dim);
  return tokens;
}

/// The public op gives empty weights to the composite path.
bool has_work(const FfnArguments& a) {
  return holds_data(a.x) && a.x.numel() > 0 && a.w_down.numel() > 0;
}

std::tuple<Tensor, Tensor> forward(const Tensor& x, const Tensor& w_gate_up, const Tensor& w_down,
                                   const OptionalTensor& norm_weight,
                                   const OptionalTensor& b_gate_up, const OptionalTensor& b_down,
                                   bool residual, int64_t activation, double eps, bool save,
                                   bool dual, int64_t path) {
  const FfnArguments a{x,
                       w_gate_up,
                       w_down,
                       norm_weight.value_or(Tensor()),
                       b_gate_up.value_or(Tensor()),
                       b_down.value_or(Tensor()),
                       residual,
                       activation,
                       eps};
  a.check();
  TORCH_CHECK(!dual || static_cast<Path>(path) == Path::GpuKernel,
              "gated_ffn: the dual product needs the gpu path");
  const NoAutocast no_autocast;
  const Tensor out = new_buffer(x.sym_sizes(), x.options());
  const Tensor pre = new_buffer({save ? tokens_in(x) : 0, w_gate_up.sym_size(0)}, x.options());
  if (has_work(a)) Ffn(a, path).forward(as_rows(out), save ? pre : Tensor(), dual);
  return {out, pre};
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes lists by value.
std::vector<Tensor> backward(const Tensor& grad_out, const OptionalTensor& pre, const Tensor& x,
                             const Tensor& w_gate_up, const Tensor& w_down,
                             const OptionalTensor& norm_weight, const OptionalTensor& b_gate_up,
                             bool residual, int64_t activation, double eps, c10::List<bool> wanted,
                             int64_t path) {
  // NOLINTEND(performance-unnecessary-value-param)
  const FfnArguments a{x,
                       w_gate_up,
                       w_down,
                       norm_weight.value_or(Tensor()),
                       b_gate_up.value_or(Tensor()),
                       Tensor(),
                       residual,
                       activation,
                       eps};
  a.check();
  const ArgumentCheck check("gated_ffn's backward", "x", x);
  check.same_type("grad_out", grad_out);
  check.shape("grad_out", grad_out, x.sym_sizes(), "like x");
  if (given(pre)) {
    check.same_type("pre", *pre);
    check.shape("pre", *pre, {tokens_in(x), w_gate_up.sym_size(0)}, "as in forward");
  }
  const NoAutocast no_autocast;
  const c10::SymIntArrayRef channels = w_down.sym_sizes().slice(0, 1);
  const std::array shapes{x.sym_sizes(),
                          w_gate_up.sym_sizes(),
                          w_down.sym_sizes(),
                          channels,
                          w_gate_up.sym_sizes().slice(0, 1),
                          channels};
  std::vector<Tensor> grads(shapes.size());
  if (wanted.get(0)) grads[0] = new_buffer(shapes[0], x.options());
  for (size_t i = 1; i < shapes.size(); ++i) {
    // A GPU makes a weight's gradient in one product, which sums in float32 itself.
    const bool at_once = i <= 2 && is_gpu(x.device());
    if (!wanted.get(i)) continue;
    grads[i] = new_buffer(
        shapes.at(i),
        x.options().dtype(at_once ? x.scalar_type() : accumulator_type(x.scalar_type())));
    if (!has_work(a)) grads[i].zero_();
  }
  if (has_work(a)) {
    std::vector<Tensor> rows = grads;
    rows[0] = as_rows(grads[0]);
    Ffn(a, path).backward(as_rows(grad_out), dense(pre, x.scalar_type()), rows);
  }
  for (Tensor& grad : grads) grad = grad.defined() ? grad : x.new_empty({0});
  return grads;
}

static_assert(std::is_same_v<decltype(forward), FfnForward>);
static_assert(std::is_same_v<decltype(backward), FfnBackward>);

}  // namespace

TORCH_LIBRARY_FRAGMENT(hearth, m) {
  m.def(
      "_ffn_forward(Tensor x, Tensor w_gate_up, Tensor w_down, Tensor? norm_weight, "
      "Tensor? b_gate_up, Tensor? b_down, bool residual, int activation, float eps, bool save, "
      "bool dual, int path) -> (Tensor, Tensor)");
  m.def(
      "_ffn_backward(Tensor grad_out, Tensor? pre, Tensor x, Tensor w_gate_up, Tensor w_down, "
      "Tensor? norm_weight, Tensor? b_gate_up, bool residual, int activation, float eps, "
      "bool[] wanted, int path) -> Tensor[]");
  for (const c10::DispatchKey key : kKernelKeys) {
    m.impl("_ffn_forward", torch::dispatch(key, TORCH_FN(forward)));
    m.impl("_ffn_backward", torch::dispatch(key, TORCH_FN(backward)));
  }
}

}  // namespace hearth::detail
