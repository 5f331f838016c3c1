#include <ATen/ops/sparse_coo_tensor.h>
#include <ATen/ops/stack.h>
#include <hearth/data/graph_files.hpp>

#include <cmath>
#include <limits>

#include "data/numbers.hpp"
#include "data/tensors.hpp"
#include "data/text_file.hpp"

namespace hearth::data {
namespace {

using c10::str;
using detail::excerpt;

constexpr int64_t kMaxSide = std::numeric_limits<int32_t>::max();

class MatrixReader {
 public:
  explicit MatrixReader(const std::filesystem::path& path) : file_(path) {
    read_banner();
    read_size();
  }

  at::Tensor read(at::ScalarType dtype) {
    int64_t row = first_array_row(0);
    int64_t column = 0;
    for (int64_t entry = 0; entry < entries_; ++entry) {
      if (!next()) {
        file_.fail(0, str("the file ends after ", entry, " of its ", entries_, " entries"));
      }
      expect_fields((sparse_ ? 2 : 0) + (pattern_ ? 0 : 1));
      if (sparse_) {
        row = integer(0, "row", 1, rows_) - 1;
        column = integer(1, "column", 1, columns_) - 1;
      }
      add(row, column, pattern_ ? 1 : value());
      if (!sparse_ && ++row == rows_) row = first_array_row(++column);
    }
    if (next()) records_.fail(str("there are more than the ", entries_, " entries announced"));
    const at::Tensor indices =
        at::stack({detail::to_tensor(row_ids_), detail::to_tensor(column_ids_)});
    const at::Tensor values = detail::to_tensor(values_).to(dtype);
    if (!values.isfinite().all().item<bool>()) file_.fail(0, str("a value overflows ", dtype));
    if (!sparse_)
      return values.new_zeros({rows_, columns_}).index_put_({indices[0], indices[1]}, values);
    return at::sparse_coo_tensor(indices, values, {rows_, columns_}).coalesce();
  }

 private:
  void read_banner() {
    const auto word = [&](size_t i) {
      return i < records_.fields().size() ? detail::normalized(records_.fields()[i]) : "";
    };
    if (!records_.next() || word(0) != "matrixmarket" || word(1) != "matrix") {
      records_.fail("expected a first line like \"%%MatrixMarket matrix coordinate real general\"");
    }
    const auto one_of = [&](size_t i, const std::vector<std::string>& known) {
      if (std::ranges::find(known, word(i)) == known.end()) {
        records_.fail(str("the header says ", excerpt(word(i)), "; expected one of ",
                          c10::Join(", ", known)));
      }
      return word(i);
    };
    sparse_ = one_of(2, {"coordinate", "array"}) == "coordinate";
    pattern_ = one_of(3, {"real", "double", "integer", "pattern"}) == "pattern";
    if (pattern_ && !sparse_) records_.fail("an array cannot be a pattern");
    const std::string symmetry = one_of(4, {"general", "symmetric", "skewsymmetric"});
    if (symmetry != "general") mirror_ = symmetry == "symmetric" ? 1 : -1;
  }

  void read_size() {
    if (!next()) file_.fail(0, "the file ends before the matrix's size");
    expect_fields(sparse_ ? 3 : 2);
    rows_ = integer(0, "number of rows", 0, kMaxSide);
    columns_ = integer(1, "number of columns", 0, kMaxSide);
    if (mirror_ != 0 && rows_ != columns_) records_.fail("a symmetric matrix must be square");
    if (sparse_) {
      entries_ = integer(2, "number of entries", 0, std::numeric_limits<int64_t>::max());
    } else {
      entries_ = mirror_ == 0 ? rows_ * columns_ : rows_ * (rows_ + mirror_) / 2;
    }
  }

  bool next() {
    while (records_.next()) {
      if (!records_.is_comment()) return true;
    }
    return false;
  }

  void expect_fields(size_t count) const {
    const size_t found = records_.fields().size();
    if (found != count) records_.fail(str("the line has ", found, " fields; expected ", count));
  }

  [[nodiscard]] int64_t integer(size_t field, const char* name, int64_t low, int64_t high) const {
    const std::string_view text = records_.fields()[field];
    const auto value = detail::plain_number<int64_t>(text);
    if (!value || *value < low || *value > high) {
      records_.fail(str("the ", name, " is ", excerpt(text), "; expected ", low, " to ", high));
    }
    return *value;
  }

  [[nodiscard]] double value() const {
    const std::string_view text = records_.fields().back();
    auto number = detail::plain_number<double>(text);
    if (!number) {  // Fortran writes 1.5D+00.
      std::string fortran(text);
      std::ranges::replace_if(fortran, [](char c) { return c == 'd' || c == 'D'; }, 'e');
      number = detail::plain_number<double>(fortran);
    }
    if (!number || !std::isfinite(*number)) {
      records_.fail(str("the value is ", excerpt(text), "; expected a finite number like 1.5"));
    }
    return *number;
  }

  /// Arrays go down the columns, and a symmetric one holds the lower triangle alone.
  [[nodiscard]] int64_t first_array_row(int64_t column) const {
    return mirror_ == 0 ? 0 : column + (mirror_ < 0 ? 1 : 0);
  }

  void add(int64_t row, int64_t column, double value) {
    row_ids_.push_back(row);
    column_ids_.push_back(column);
    values_.push_back(value);
    if (mirror_ == 0 || row == column) return;
    row_ids_.push_back(column);
    column_ids_.push_back(row);
    values_.push_back(mirror_ * value);
  }

  detail::TextFile file_;
  detail::Records records_{file_, detail::kBlanks};
  bool sparse_ = true;
  bool pattern_ = false;
  int mirror_ = 0;  // what an entry's mirror image is multiplied by
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t entries_ = 0;
  std::vector<int64_t> row_ids_;  // These grow with what is read, never with what is announced.
  std::vector<int64_t> column_ids_;
  std::vector<double> values_;
};

}  // namespace

at::Tensor read_matrix_market(const std::filesystem::path& file, at::ScalarType dtype) {
  return MatrixReader(file).read(dtype);
}

}  // namespace hearth::data
