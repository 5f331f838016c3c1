#include "data/matrix_market.hpp"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <hearth/data/graph_files.hpp>

#include <cmath>
#include <limits>

#include "data/numbers.hpp"
#include "data/reading.hpp"
#include "data/tensors.hpp"

namespace hearth::data {
namespace detail {
namespace {

using c10::str;
using Entry = MatrixMarket::Entry;

constexpr int64_t kMaxSide = std::numeric_limits<int32_t>::max();

void check_fits(const TextFile& file, double largest, at::ScalarType dtype) {
  if (!at::scalar_tensor(largest, at::kDouble).to(dtype).isfinite().item<bool>())
    file.fail(0, str("a value overflows ", dtype));
}

at::Tensor read_dense(const TextFile& file, MatrixMarket& matrix, at::ScalarType dtype) {
  constexpr size_t kBlock = 1 << 16;
  GrowingTensor collected(dtype);  // It grows with what is read, never with what is announced.
  std::vector<double> block;
  double largest = 0;
  while (const auto entry = matrix.next()) {
    block.push_back(entry->value);
    largest = std::max(largest, std::abs(entry->value));
    if (block.size() == kBlock) collected.append(block, dtype);
  }
  collected.append(block, dtype);
  check_fits(file, largest, dtype);
  at::Tensor values = collected.values();
  if (matrix.mirror == 0)
    return values.view({matrix.columns, matrix.rows}).t().clone(at::MemoryFormat::Contiguous);
  const at::Tensor whole = values.new_zeros({matrix.rows, matrix.columns});
  for (int64_t column = 0; column < matrix.columns; ++column) {
    const int64_t first = matrix.first_array_row(column);
    const at::Tensor part = values.slice(0, 0, matrix.rows - first);
    whole.select(1, column).slice(0, first).copy_(part);
    whole.select(0, column).slice(0, first).copy_(matrix.mirror > 0 ? part : -part);
    values = values.slice(0, part.numel());
  }
  return whole;
}

/// It sorts and sums in place, since LibTorch's `coalesce` would hold three copies.
at::Tensor read_sparse(const TextFile& file, MatrixMarket& matrix, at::ScalarType dtype) {
  std::vector<Entry> entries;
  while (const auto entry = matrix.next()) {
    entries.push_back(*entry);
    if (matrix.mirror != 0 && entry->row != entry->column)
      entries.push_back({entry->column, entry->row, matrix.mirror * entry->value});
  }
  const auto place = [](const Entry& entry) { return std::pair(entry.row, entry.column); };
  std::ranges::sort(entries, {}, place);
  size_t kept = 0;
  for (const Entry& entry : entries) {
    if (kept == 0 || place(entries[kept - 1]) != place(entry)) {
      entries[kept++] = entry;
    } else if (matrix.has_both_triangles() && entry.row != entry.column) {
      file.fail(0, str("the entry (", entry.row + 1, ", ", entry.column + 1,
                       ") is given twice; a symmetric file holds one triangle, so say \"general\" "
                       "in the first line if it holds both"));
    } else {
      entries[kept - 1].value += entry.value;
    }
  }
  entries.resize(kept);
  const at::Tensor indices = at::empty({2, std::ssize(entries)}, at::kLong);
  auto* index = indices.mutable_data_ptr<int64_t>();
  double largest = 0;
  for (size_t i = 0; i < kept; ++i) {
    index[i] = entries[i].row;
    index[kept + i] = entries[i].column;
    largest = std::max(largest, std::abs(entries[i].value));
  }
  check_fits(file, largest, dtype);
  return at::sparse_coo_tensor(indices, member_tensor(entries, &Entry::value, dtype),
                               {matrix.rows, matrix.columns}, at::TensorOptions(dtype),
                               /*is_coalesced=*/true);
}

}  // namespace

bool MatrixMarket::begins(TextFile& file) {
  Records first(file, kBlanks);
  return first.next() && first.is_comment() && normalized(first.field(0)) == "matrixmarket";
}

MatrixMarket::MatrixMarket(TextFile& file) : file_(&file), records_(file, kBlanks) {
  read_banner();
  read_size();
}

std::optional<Entry> MatrixMarket::next() {
  const bool more = records_.next_data();
  if (read_ == entries_) {
    if (more) records_.fail(str("there are more than the ", entries_, " entries announced"));
    return std::nullopt;
  }
  if (!more) file_->fail(0, str("the file ends after ", read_, " of its ", entries_, " entries"));
  ++read_;
  expect_fields((sparse ? 2 : 0) + (pattern ? 0 : 1));
  if (sparse) {
    row_ = integer(0, "row", 1, rows) - 1;
    column_ = integer(1, "column", 1, columns) - 1;
    above_diagonal_ = above_diagonal_ || row_ < column_;
    below_diagonal_ = below_diagonal_ || row_ > column_;
  }
  const Entry entry{static_cast<int32_t>(row_), static_cast<int32_t>(column_),
                    pattern ? 1 : value()};
  if (!sparse && ++row_ == rows) row_ = first_array_row(++column_);
  return entry;
}

void MatrixMarket::read_banner() {
  const auto word = [&](size_t i) { return normalized(records_.field(i)); };
  if (!records_.next() || word(0) != "matrixmarket" || word(1) != "matrix") {
    records_.fail("expected a first line like \"%%MatrixMarket matrix coordinate real general\"");
  }
  const auto one_of = [&](size_t i, const std::vector<std::string>& known) {
    if (std::ranges::count(known, word(i), normalized) == 0) {
      records_.fail(
          str("the header says ", excerpt(word(i)), "; expected one of ", c10::Join(", ", known)));
    }
    return word(i);
  };
  sparse = one_of(2, {"coordinate", "array"}) == "coordinate";
  pattern = one_of(3, {"real", "double", "integer", "unsigned-integer", "pattern"}) == "pattern";
  if (pattern && !sparse) records_.fail("an array cannot be a pattern");
  const std::string symmetry = one_of(4, {"general", "symmetric", "hermitian", "skew-symmetric"});
  if (symmetry != "general") mirror = symmetry == "skewsymmetric" ? -1 : 1;
}

void MatrixMarket::read_size() {
  if (!records_.next_data()) file_->fail(0, "the file ends before the matrix's size");
  expect_fields(sparse ? 3 : 2);
  rows = integer(0, "number of rows", 0, kMaxSide);
  columns = integer(1, "number of columns", 0, kMaxSide);
  if (mirror != 0 && rows != columns) records_.fail("a symmetric matrix must be square");
  if (sparse) {
    entries_ = integer(2, "number of entries", 0, std::numeric_limits<int64_t>::max());
  } else {
    entries_ = mirror == 0 ? rows * columns : rows * (rows + mirror) / 2;
  }
  row_ = first_array_row(0);
}

void MatrixMarket::expect_fields(size_t count) const {
  const size_t found = records_.fields().size();
  if (found != count) records_.fail(str("the line has ", found, " fields; expected ", count));
}

int64_t MatrixMarket::integer(size_t field, const char* name, int64_t low, int64_t high) const {
  const std::string_view text = records_.field(field);
  const auto value = plain_number<int64_t>(text);
  if (!value || *value < low || *value > high) {
    records_.fail(str("the ", name, " is ", excerpt(text), "; expected ", low, " to ", high));
  }
  return *value;
}

double MatrixMarket::value() const {
  const std::string_view text = records_.fields().back();
  auto number = plain_number<double>(text);
  if (!number) {  // Fortran writes 1.5D+00.
    std::string fortran(text);
    std::ranges::replace_if(fortran, [](char c) { return c == 'd' || c == 'D'; }, 'e');
    number = plain_number<double>(fortran);
  }
  if (!number || !std::isfinite(*number)) {
    records_.fail(str("the value is ", excerpt(text), "; expected a finite number like 1.5"));
  }
  return *number;
}

at::Tensor read_matrix(TextFile& file, at::ScalarType dtype) {
  MatrixMarket matrix(file);
  return matrix.sparse ? read_sparse(file, matrix, dtype) : read_dense(file, matrix, dtype);
}

}  // namespace detail

at::Tensor read_matrix_market(const std::filesystem::path& file, at::ScalarType dtype) {
  return detail::within_memory(file, [&] {
    detail::TextFile text(file, {});
    return detail::read_matrix(text, dtype);
  });
}

}  // namespace hearth::data
