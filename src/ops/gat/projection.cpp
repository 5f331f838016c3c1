// The dense half of a GAT layer: the projection of its input, and the attention scores.
#include <ATen/ops/add.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/mm.h>
#include <hearth/ops/detail/gat_projection.hpp>

#include "ops/autograd.hpp"
#include "ops/gat/scores.hpp"
#include "ops/gat/sparse_product.hpp"
#include "ops/product.hpp"
#include "platform/cpu/parallel.hpp"

namespace hearth::detail {
namespace {

const OpName kGatProjection("gat_projection");

Tensor buffered_mm(const Tensor& a, const Tensor& b) {
  if (at::GradMode::is_enabled()) return a.mm(b);
  Tensor out = new_buffer({a.size(0), b.size(1)}, a.options());
  return at::mm_out(out, a, b);
}

/// The features and the scores of each tile of nodes, made while the tile is in cache.
class TiledProjection {
 public:
  static constexpr int64_t kTileRows = 96;

  explicit TiledProjection(const Tensor& x) : x_(dense(x, at::kFloat)) {}

  [[nodiscard]] variable_list forward(const Tensor& weight, const Tensor& score_weight) const {
    const int64_t score_count = score_weight.size(0);
    const int64_t padded_count = kernels::round_up(score_count, TiledProduct::kColumnMultiple);
    const Tensor to_features = weight.t().contiguous();
    const Tensor to_scores =
        at::constant_pad_nd(score_weight.t(), {0, padded_count - score_count}).contiguous();
    const Tensor features = new_buffer({x_.size(0), weight.size(0)}, x_.options());
    const Tensor scores = new_buffer({x_.size(0), padded_count}, x_.options());
    for_each_tile([&](int64_t /*chunk*/, const auto& tile_of) {
      product_.multiply(tile_of(features), tile_of(x_), Matrix::of(to_features), Write::Replace);
      product_.multiply(tile_of(scores), tile_of(x_), Matrix::of(to_scores), Write::Replace);
    });
    if (padded_count == score_count) return {features, scores};
    return {features, scores.narrow(1, 0, score_count).clone()};
  }

  /// The gradients of `x`, if it is wanted, and of both weights.
  [[nodiscard]] variable_list backward(const Tensor& grad_features, const Tensor& grad_scores,
                                       const Tensor& weight, const Tensor& score_weight,
                                       bool wants_x) const {
    struct Side {
      Tensor grad;
      Tensor weight;
      Tensor chunk_sums;  ///< The weight's gradient from each chunk, one below the other.
      Write to_grad_x;
    };
    const auto side = [&](const Tensor& grad, const Tensor& w, Write to_grad_x) {
      return Side{dense(grad, at::kFloat), w.contiguous(),
                  x_.new_zeros({chunks() * w.size(0), w.size(1)}), to_grad_x};
    };
    const std::array sides{side(grad_features, weight, Write::Replace),
                           side(grad_scores, score_weight, Write::Add)};
    const Tensor grad_x = wants_x ? new_buffer(x_.sym_sizes(), x_.options()) : Tensor();
    for_each_tile([&](int64_t chunk, const auto& tile_of) {
      for (const Side& each : sides) {
        const Matrix grad = tile_of(each.grad);
        if (wants_x)
          product_.multiply(tile_of(grad_x), grad, Matrix::of(each.weight), each.to_grad_x);
        const Matrix sum =
            Matrix::of(each.chunk_sums).slice_rows(chunk * grad.columns, grad.columns);
        product_.multiply(sum, grad.transposed(), tile_of(x_), Write::Add);
      }
    });
    variable_list grads{grad_x};
    for (const Side& each : sides)
      grads.push_back(each.chunk_sums.unflatten(0, {chunks(), each.weight.size(0)}).sum(0));
    return grads;
  }

 private:
  /// A task is a chunk of tiles, with its own sums of the weights' gradients. The chunks depend on
  /// the sizes alone, so the number of threads does not change the result.
  [[nodiscard]] int64_t chunks() const {
    constexpr int64_t kLeastTilesPerChunk = 2;
    constexpr int64_t kMostChunks = 128;
    return std::clamp<int64_t>(x_.size(0) / (kLeastTilesPerChunk * kTileRows), 1, kMostChunks);
  }

  /// Calls `body(chunk, tile_of)` for each tile, where `tile_of(matrix)` gives the tile's rows.
  template <class F>
  void for_each_tile(const F& body) const {
    const int64_t tiles = kernels::ceil_div(x_.size(0), kTileRows);
    const int64_t count = chunks();
    kernels::cpu::parallel_tasks(count, [&](int64_t chunk, int /*thread*/) {
      for (int64_t tile = chunk * tiles / count; tile < (chunk + 1) * tiles / count; ++tile) {
        body(chunk, [tile](const Tensor& matrix) {
          return Matrix::of(matrix).slice_rows(tile * kTileRows, kTileRows);
        });
      }
    });
  }

  Tensor x_;
  TiledProduct product_ = TiledProduct::on_cpu();
};

/// The features and the scores, as two products with one `x`. Left to autograd, each would make its
/// own gradient of `x`, to be added up in a third pass.
class FeaturesAndScores : public torch::autograd::Function<FeaturesAndScores> {
 public:
  static variable_list forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                               const Tensor& score_weight, bool tiled) {
    context->save_for_backward({x, weight, score_weight});
    context->saved_data["tiled"] = tiled;
    if (tiled) return TiledProjection(x).forward(weight, score_weight);
    return {buffered_mm(x, weight.t()), buffered_mm(x, score_weight.t())};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const NoAutocast no_autocast;
    const auto [x, weight, score_weight] = saved_tensors<3>(context);
    const Tensor& grad_features = grads[0];
    const Tensor& grad_scores = grads[1];
    const bool wants_x = context->needs_input_grad(0);
    variable_list result;
    if (context->saved_data["tiled"].toBool() && !at::GradMode::is_enabled()) {
      result =
          TiledProjection(x).backward(grad_features, grad_scores, weight, score_weight, wants_x);
    } else {
      result = {
          wants_x ? buffered_mm(grad_features, weight).addmm_(grad_scores, score_weight) : Tensor(),
          context->needs_input_grad(1) ? grad_features.t().mm(x) : Tensor(),
          context->needs_input_grad(2) ? grad_scores.t().mm(x) : Tensor()};
    }
    result.emplace_back();  // For `tiled`.
    return result;
  }
};

/// `rows + bias`, or a copy of `rows`, in a buffer that is cheap to touch first.
class BufferedSum : public torch::autograd::Function<BufferedSum> {
 public:
  static Tensor forward(AutogradContext* context, const Tensor& rows, const OptionalTensor& bias) {
    context->saved_data["bias"] = given(bias) && bias->requires_grad();
    Tensor out = new_buffer(rows.sym_sizes(), rows.options());
    return given(bias) ? at::add_out(out, rows, bias->to(rows.scalar_type())) : out.copy_(rows);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const Tensor& grad = grads[0];
    const bool bias = context->saved_data["bias"].toBool();
    return {grad, bias ? grad.sum(0, false, accumulator_type(grad.scalar_type())) : Tensor()};
  }
};

/// [K * H, H * C]: the matrix that takes projected features to scores.
Tensor score_matrix(const Tensor& attention) {
  const Tensor vectors = attention.to(accumulator_type(attention.scalar_type()));
  const Tensor own_head = at::eye(vectors.size(1), vectors.options()).unsqueeze(2);
  return vectors.unsqueeze(1).mul(own_head).flatten(2).flatten(0, 1);
}

/// [K * H, I]: the matrix that takes the input straight to scores.
Tensor folded_weight(const Tensor& weight, const Tensor& attention) {
  const NoAutocast no_autocast;
  const Tensor vectors = attention.to(accumulator_type(attention.scalar_type())).transpose(0, 1);
  const Tensor by_head =
      weight.to(vectors.scalar_type()).unflatten(0, {attention.size(1), attention.size(2)});
  return vectors.bmm(by_head).transpose(0, 1).flatten(0, 1);
}

Tensor full_precision_linear(const Tensor& x, const Tensor& weight) {
  const NoAutocast no_autocast;
  const Tensor columns = to_float(weight).t();
  return x.layout() == at::kStrided ? to_float(x).mm(columns)
                                    : sparse_product(to_float(x), columns);
}

/// Why the tiled product cannot project a dense `x`, or null. `rounded` says that autocast would
/// round the weight.
const char* projection_obstacle(const Tensor& x, const Tensor& weight, bool rounded) {
  constexpr int64_t kMostWeightsInCache = 256 * 256;
  if (is_gpu(x.device())) return "its kernel is for the CPU";
  if (const char* obstacle = tiled_product_obstacle(x, weight)) return obstacle;
  if (rounded) return "its kernel is for float32";
  if (weight.numel() == 0 || !TiledProduct::takes_weight(weight) || x.size(1) != weight.size(1))
    return "its kernel needs a multiple of 16 channels, in and out";
  if (weight.numel() > kMostWeightsInCache) return "the weight is too large to stay in cache";
  return nullptr;
}

/// `scores` holds one side's heads, or both sides'.
GatProjection split_sides(const Tensor& features, const Tensor& scores, int64_t heads) {
  if (scores.size(1) == heads) return {features, scores, Tensor()};
  const std::vector<Tensor> sides = scores.split(heads, 1);
  return {features, sides[0], sides[1]};
}

}  // namespace

Tensor project_linear(const Tensor& x, const Tensor& weight) {
  if (x.layout() == at::kStrided) return x.mm(weight.t());
  // Sparse products lack half precision on most devices.
  return to_autocast_type(full_precision_linear(x, weight).to(weight.scalar_type()));
}

Tensor project_scores(const Tensor& x, const Tensor& weight, const Tensor& attention) {
  // A float32 copy of a wide half-precision `x` costs a GPU more than its projection.
  if (is_gpu(x.device()) && x.scalar_type() != accumulator_type(x.scalar_type()) &&
      2 * x.size(1) >= weight.size(0)) {
    return gat_project(x, weight, attention, Tensor()).score_src;
  }
  return full_precision_linear(x, folded_weight(weight, attention));
}

GatProjection gat_project(const Tensor& x, const Tensor& weight, const Tensor& att_src,
                          const Tensor& att_dst) {
  constexpr int64_t kLeastTiledRows = 16 * TiledProjection::kTileRows;
  const int64_t heads = att_src.size(1);
  const bool is_dense = x.layout() == at::kStrided;
  const bool rounded = weight.scalar_type() != at::kDouble && is_autocast_on(weight.device());
  // Scores come from the input or from its projection, whichever is less to read.
  const bool scores_from_x = is_dense && x.size(1) <= 2 * weight.size(0);
  const bool tiled =
      is_dense && takes_tiled_product(kGatProjection, projection_obstacle(x, weight, rounded),
                                      /*faster=*/scores_from_x && x.size(0) >= kLeastTiledRows);
  if (is_gpu(x.device())) {
    const Tensor features = project_linear(x, weight);
    auto [score_src, score_dst] =
        gat_scores(features.unflatten(1, {heads, att_src.size(2)}), att_src, att_dst);
    return {features, std::move(score_src), std::move(score_dst)};
  }
  const Tensor attention = att_dst.defined() ? at::cat({att_src, att_dst}) : att_src;
  if (scores_from_x || tiled) {
    const bool full_precision = !rounded && x.scalar_type() == weight.scalar_type() &&
                                x.scalar_type() == accumulator_type(x.scalar_type());
    if (!full_precision)
      return split_sides(project_linear(x, weight), project_scores(x, weight, attention), heads);
    const variable_list both =
        FeaturesAndScores::apply(x, weight, folded_weight(weight, attention), tiled);
    return split_sides(both[0], both[1], heads);
  }
  const Tensor features = project_linear(x, weight);
  return split_sides(features, full_precision_linear(features, score_matrix(attention)), heads);
}

Tensor gat_finish(const Tensor& out, const Tensor& residual, const Tensor& bias) {
  Tensor sum = BufferedSum::apply(out, if_defined(bias));
  return residual.defined() ? sum.add_(residual) : sum;
}

}  // namespace hearth::detail
