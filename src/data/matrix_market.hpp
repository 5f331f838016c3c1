#pragma once

#include <ATen/core/Tensor.h>

#include "data/text_file.hpp"

namespace hearth::data::detail {

/// The entries of a Matrix Market file, as it lists them.
class MatrixMarket {
 public:
  struct Entry {
    int32_t row;  ///< From 0.
    int32_t column;
    double value;
  };

  static bool begins(TextFile& file);
  explicit MatrixMarket(TextFile& file);

  /// Empty at the end.
  std::optional<Entry> next();

  /// Arrays go down the columns, and a symmetric one holds the lower triangle alone.
  [[nodiscard]] int64_t first_array_row(int64_t column) const {
    return mirror == 0 ? 0 : column + (mirror < 0 ? 1 : 0);
  }
  /// Whether a symmetric file had entries on both sides of the diagonal.
  [[nodiscard]] bool has_both_triangles() const {
    return mirror != 0 && above_diagonal_ && below_diagonal_;
  }

  bool sparse = true;
  bool pattern = false;
  int mirror = 0;  ///< What an entry's mirror image is multiplied by.
  int64_t rows = 0;
  int64_t columns = 0;

 private:
  void read_banner();
  void read_size();
  void expect_fields(size_t count) const;
  [[nodiscard]] int64_t integer(size_t field, const char* name, int64_t low, int64_t high) const;
  [[nodiscard]] double value() const;

  TextFile* file_;
  Records records_;
  int64_t entries_ = 0;
  int64_t read_ = 0;
  int64_t row_ = 0;
  int64_t column_ = 0;
  bool above_diagonal_ = false;
  bool below_diagonal_ = false;
};

at::Tensor read_matrix(TextFile& file, at::ScalarType dtype);

}  // namespace hearth::data::detail
