#include "train/sparse_storage.hpp"

#include <ATen/ATen.h>
#include <ATen/SparseCsrTensorUtils.h>
#include <ATen/core/grad_mode.h>

namespace hearth::detail {
namespace {

/// The member of this name holds the sizes.
using NamedLayout = std::pair<std::string_view, at::Layout>;
constexpr std::array<NamedLayout, 5> kLayouts{{{":sparse_coo", at::kSparse},
                                               {":sparse_csr", at::kSparseCsr},
                                               {":sparse_csc", at::kSparseCsc},
                                               {":sparse_bsr", at::kSparseBsr},
                                               {":sparse_bsc", at::kSparseBsc}}};

TensorMap members_of(const at::Tensor& sparse) {
  if (sparse.is_sparse()) {
    return {{":indices", sparse._indices()},
            {":values", sparse._values()},
            {":coalesced", at::scalar_tensor(sparse.is_coalesced(), at::kBool)}};
  }
  const auto [compressed, plain] = at::sparse_csr::getCompressedPlainIndices(sparse);
  return {{":compressed_indices", compressed}, {":indices", plain}, {":values", sparse.values()}};
}

at::Tensor take_sparse(StoredMap& stored, const std::string& name, const NamedLayout& layout) {
  const auto take = [&](std::string_view member) {
    const std::string key = name + std::string(member);
    at::Tensor tensor = read_named(stored, key);
    stored.erase(key);
    return tensor;
  };
  const at::Tensor listed = take(layout.first);
  const at::IntArrayRef sizes(listed.const_data_ptr<int64_t>(), listed.numel());
  const at::Tensor indices = take(":indices");
  const at::Tensor values = take(":values");
  const auto options = values.options().layout(layout.second);
  if (layout.second == at::kSparse) {
    const bool coalesced = take(":coalesced").item<bool>();
    at::_validate_sparse_coo_tensor_args(indices, values, sizes, coalesced);
    return at::sparse_coo_tensor(indices, values, sizes, options, coalesced);
  }
  const at::Tensor compressed = take(":compressed_indices");
  at::_validate_sparse_compressed_tensor_args(compressed, indices, values, sizes, layout.second);
  return at::sparse_compressed_tensor(compressed, indices, values, sizes, options);
}

/// Empty for a layout without blocks.
at::DimVector block_size(const at::Tensor& sparse) {
  if (sparse.layout() != at::kSparseBsr && sparse.layout() != at::kSparseBsc) return {};
  return at::sparse_csr::getBlockSize(sparse);
}

}  // namespace

TensorMap split_sparse(const TensorMap& tensors) {
  TensorMap dense;
  for (const auto& [name, tensor] : tensors) {
    const auto* layout = std::ranges::find(kLayouts, tensor.layout(), &NamedLayout::second);
    if (layout == kLayouts.end()) {
      dense[name] = tensor.is_mkldnn() ? tensor.to_dense() : tensor;
      continue;
    }
    dense[name + std::string(layout->first)] = at::tensor(tensor.sizes(), at::kLong);
    put_under(name, members_of(tensor.detach()), dense);
  }
  return dense;
}

StoredMap join_sparse(StoredMap stored, const std::string& file) {
  std::vector<std::pair<std::string, NamedLayout>> found;
  for (const auto& entry : stored) {
    for (const NamedLayout& layout : kLayouts) {
      if (!entry.first.ends_with(layout.first)) continue;
      found.emplace_back(entry.first.substr(0, entry.first.size() - layout.first.size()), layout);
    }
  }
  for (const auto& [name, layout] : found) {
    try {
      stored.insert_or_assign(name, StoredTensor(take_sparse(stored, name, layout)));
    } catch (const c10::Error& error) {
      TORCH_CHECK(false, file, ": the sparse tensor ", name,
                  " is not valid: ", error.what_without_backtrace());
    }
  }
  return stored;
}

at::Tensor sparse_like(const at::Tensor& target, const at::Tensor& values) {
  const at::DimVector block = block_size(target);
  at::OptionalIntArrayRef blocks;
  if (!block.empty()) blocks.emplace(block);
  at::Tensor like = values.detach();
  if (like.layout() == at::kStrided) {
    like = like.to_sparse(target.layout(), blocks, target.dense_dim());
  } else if (like.layout() != target.layout()) {
    like = like.to_sparse(target.layout(), blocks);
  }
  TORCH_CHECK(like.dense_dim() == target.dense_dim(), "it has ", like.dense_dim(),
              " dense dimensions, not ", target.dense_dim());
  return like.to(target.device(), target.scalar_type());
}

void overwrite_sparse(const at::Tensor& target, const at::Tensor& values) {
  const at::NoGradGuard no_grad;
  if (target.is_sparse()) {
    target.copy_(values);
    return;
  }
  // `copy_` wants as many entries on both sides.
  const auto [compressed, plain] = at::sparse_csr::getCompressedPlainIndices(values);
  const at::ScalarType index_type = at::sparse_csr::getIndexDtype(target);
  const auto copy = [](const at::Tensor& member, at::ScalarType type) {
    return member.to(type, /*non_blocking=*/false, /*copy=*/true);
  };
  at::sparse_csr::get_sparse_csr_impl(target)->set_member_tensors(
      copy(compressed, index_type), copy(plain, index_type),
      copy(values.values(), values.scalar_type()), target.sizes().vec());
  if (!target.is_inference()) target.unsafeGetTensorImpl()->bump_version();
}

}  // namespace hearth::detail
