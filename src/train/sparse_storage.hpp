// A sparse tensor is stored as several dense ones, which docs/formats.md describes.
#pragma once

#include "train/stored_tensor.hpp"

namespace hearth::detail {

/// Replaces each sparse tensor by its dense members.
TensorMap split_sparse(const TensorMap& tensors);

/// The reverse. It reads those members, and throws, beginning with `file`, if they are not valid.
StoredMap join_sparse(StoredMap stored, const std::string& file);

/// `values` with the layout, type and device of the sparse `target`. Throws if they cannot have it.
at::Tensor sparse_like(const at::Tensor& target, const at::Tensor& values);

/// Takes the result of `sparse_like`, which may have another number of entries.
void overwrite_sparse(const at::Tensor& target, const at::Tensor& values);

}  // namespace hearth::detail
