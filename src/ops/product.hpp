// Hearth's own float32 matrix products on the CPU, for where LibTorch's are slow.
//
// A BLAS packs both operands on every call, which a right operand that stays in cache does not
// repay. The tiled product keeps a tile of the result in registers, and reads the operands in
// place. For larger weights, gemm.hpp chooses between LibTorch's GEMM and Hearth's.
#pragma once

#include "ops/dispatch.hpp"
#include "ops/support.hpp"
#include "product/params.hpp"

namespace hearth::detail {

/// A view of a float32 matrix on the CPU. Unlike a tensor's, its slices cost nothing.
struct Matrix {
  float* data;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;

  static Matrix of(const Tensor& matrix) {
    return {const_cast<float*>(matrix.const_data_ptr<float>()), matrix.size(0), matrix.size(1),
            matrix.stride(0), matrix.stride(1)};
  }

  /// `count` rows from `first`, or as many as there are.
  [[nodiscard]] Matrix slice_rows(int64_t first, int64_t count) const {
    return {data + first * row_stride, std::min(count, rows - first), columns, row_stride,
            column_stride};
  }
  [[nodiscard]] Matrix slice_columns(int64_t first, int64_t count) const {
    return transposed().slice_rows(first, count).transposed();
  }
  [[nodiscard]] Matrix transposed() const {
    return {data, columns, rows, column_stride, row_stride};
  }
};

/// A sparse matrix as its entries (COO), in any order. The tensors are dense and equally long.
struct SparseEntries {
  Tensor rows;     ///< int64
  Tensor columns;  ///< int64
  Tensor values;   ///< float32

  [[nodiscard]] SparseEntries transposed() const { return {columns, rows, values}; }
};

enum class Write : uint8_t { Replace, Add };

class TiledProduct {
 public:
  /// The right operand and the result have a multiple of this many columns.
  static constexpr int64_t kColumnMultiple = kernels::cpu::kProductColumns;

  /// Whether `weight` can be the right operand both as it is and transposed.
  static bool takes_weight(const Tensor& weight) {
    return weight.size(0) % kColumnMultiple == 0 && weight.size(1) % kColumnMultiple == 0;
  }

  /// Empty if these kernels lack the product, as a GPU's do.
  static std::optional<TiledProduct> of(const KernelLaunch& launch);
  static TiledProduct on_cpu();

  /// `out` = `a b`, or `out` += `a b`. `a` may have any strides; the rows of the others are dense.
  /// It uses all threads, unless it is called from one of them. The result does not depend on that.
  void multiply(const Matrix& out, const Matrix& a, const Matrix& b, Write write) const;

  /// `a b` as [`rows`, columns of `b`], for a dense `b` of any width. The entries lie within that.
  [[nodiscard]] Tensor multiply(const SparseEntries& a, int64_t rows, const Tensor& b) const;

  /// A float32 matrix as a contiguous one. It transposes several times as fast as LibTorch's copy.
  [[nodiscard]] Tensor dense_rows(const Tensor& matrix) const;

 private:
  explicit TiledProduct(const kernels::product::Kernels& kernels) : kernels_(&kernels) {}

  const kernels::product::Kernels* kernels_;
};

/// Whether to use the tiled product or LibTorch's. `obstacle`, unless null, says why the tiled one
/// cannot run. Where it can, a forced path decides, and otherwise `faster`.
inline bool is_tiled(Path forced, const char* obstacle, bool faster) {
  return obstacle == nullptr && (forced == Path::CpuKernel || (forced == Path::Auto && faster));
}

/// `is_tiled` for the path that is forced on the product `op`, which this records. A path that is
/// forced by name and cannot run throws. One that is forced on every op does not, since a fused op
/// on that path may use LibTorch's GEMM too.
bool takes_tiled_product(const OpName& op, const char* obstacle, bool faster);

/// What keeps a CPU kernel that is called outside the dispatcher from this operand, or null.
const char* direct_read_obstacle(const Tensor& tensor);

/// What keeps the tiled product from any call on `a` and `b`, or null.
const char* tiled_product_obstacle(const Tensor& a, const Tensor& b);

}  // namespace hearth::detail
