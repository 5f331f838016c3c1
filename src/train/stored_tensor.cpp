#include "train/stored_tensor.hpp"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/accumulate.h>

#include <fstream>

#include "train/tensor_bytes.hpp"

namespace hearth::detail {
namespace {

constexpr int64_t kPieceBytes = int64_t{4} << 20;

/// Visits views of at most `most` elements, which cover the tensor in row-major order.
void for_each_piece(const at::Tensor& tensor, int64_t most,
                    const std::function<void(const at::Tensor&)>& visit) {
  if (tensor.numel() == 0) return;
  if (tensor.numel() <= most) return visit(tensor);
  const int64_t rows = most / (tensor.numel() / tensor.size(0));
  for (int64_t row = 0; row < tensor.size(0); row += std::max<int64_t>(rows, 1)) {
    for_each_piece(rows > 0 ? tensor.slice(0, row, row + rows) : tensor.select(0, row), most,
                   visit);
  }
}

/// LibTorch cannot copy every one-byte type that it can hold.
at::Tensor as_copyable(const at::Tensor& tensor) {
  const bool small_float = tensor.is_floating_point() && tensor.element_size() == 1;
  return small_float ? tensor.view(at::kByte) : tensor;
}

/// As `copy_`, which refuses a target that was made by `expand`.
void overwrite(at::Tensor target, at::Tensor values) {
  for (int64_t dim = 0; dim < target.dim(); ++dim) {
    if (target.stride(dim) != 0 || target.size(dim) < 2) continue;
    target = target.narrow(dim, 0, 1);
    values = values.narrow(dim, 0, 1);
  }
  if (target.dtype() == values.dtype()) {
    as_copyable(target).copy_(as_copyable(values));
  } else {
    target.copy_(values);
  }
}

}  // namespace

void stream_bytes(const at::Tensor& tensor, const ByteSink& sink) {
  for_each_piece(as_copyable(tensor.detach()), kPieceBytes / tensor.element_size(),
                 [&](const at::Tensor& piece) { sink(bytes_of(packed(piece))); });
}

std::shared_ptr<const ByteSource> ByteSource::of_file(const std::filesystem::path& path) {
  const std::string file = path.string();
  std::error_code error;
  TORCH_CHECK(!std::filesystem::is_directory(path, error), file, ": this is a folder, not a file");
  TORCH_CHECK(std::filesystem::is_regular_file(path, error), file, ": cannot open this file");
  const auto in = std::make_shared<std::ifstream>(path, std::ios::binary | std::ios::ate);
  TORCH_CHECK(*in, file, ": cannot open this file");
  const auto read = [in, file](uint64_t offset, void* to, uint64_t count) {
    in->seekg(static_cast<std::streamoff>(offset));
    TORCH_CHECK(in->read(static_cast<char*>(to), static_cast<std::streamsize>(count)), file,
                ": the file is cut short");
  };
  return std::make_shared<ByteSource>(ByteSource{file, static_cast<uint64_t>(in->tellg()), read});
}

std::shared_ptr<const ByteSource> ByteSource::of_bytes(std::string name, std::string bytes) {
  const uint64_t size = bytes.size();
  auto read = [name, bytes = std::move(bytes)](uint64_t offset, void* to, uint64_t count) {
    TORCH_CHECK(offset + count <= bytes.size(), name, ": the bytes are cut short");
    bytes.copy(static_cast<char*>(to), count, offset);
  };
  return std::make_shared<ByteSource>(ByteSource{std::move(name), size, std::move(read)});
}

StoredTensor::StoredTensor(at::Tensor held)
    : held_(std::move(held)), dtype_(held_.scalar_type()), sizes_(held_.sizes().vec()) {}

StoredTensor::StoredTensor(std::shared_ptr<const ByteSource> source, uint64_t offset,
                           at::ScalarType dtype, std::vector<int64_t> sizes, std::string label)
    : source_(std::move(source)),
      offset_(offset),
      dtype_(dtype),
      sizes_(std::move(sizes)),
      label_(std::move(label)) {}

at::Tensor StoredTensor::read() const {
  if (held_.defined()) return held_;
  check();
  at::Tensor tensor = at::empty(sizes_, dtype_);
  source_->read(offset_, tensor.mutable_data_ptr(), tensor.nbytes());
  return tensor;
}

void StoredTensor::stream(const ByteSink& sink) const {
  if (held_.defined()) return stream_bytes(held_, sink);
  const int64_t total = c10::multiply_integers(sizes_) * c10::elementSize(dtype_);
  std::string piece;
  for (int64_t done = 0; done < total; done += kPieceBytes) {
    piece.resize(std::min(kPieceBytes, total - done));
    source_->read(offset_ + done, piece.data(), piece.size());
    sink(piece);
  }
}

void StoredTensor::check() const {
  if (held_.defined() || dtype_ != at::kBool) return;
  stream([&](std::string_view bytes) {
    TORCH_CHECK(std::ranges::all_of(bytes, [](char byte) { return byte == 0 || byte == 1; }),
                label_, " is BOOL but holds more than 0 and 1");
  });
}

void StoredTensor::copy_to(const at::Tensor& target) const {
  const c10::InferenceMode mode(target.is_inference());
  const at::NoGradGuard no_grad;
  if (held_.defined()) return overwrite(target, held_);
  const auto width = static_cast<int64_t>(c10::elementSize(dtype_));
  uint64_t offset = offset_;
  std::vector<char> staged;
  const int64_t most = kPieceBytes / std::max(width, target.element_size());
  for_each_piece(target.detach(), most, [&](const at::Tensor& piece) {
    const int64_t count = piece.numel() * width;
    if (piece.is_cpu() && piece.is_contiguous() && piece.scalar_type() == dtype_ &&
        !piece.is_conj() && !piece.is_neg()) {
      source_->read(offset, piece.mutable_data_ptr(), count);
      piece.unsafeGetTensorImpl()->bump_version();
    } else {
      staged.resize(count);
      source_->read(offset, staged.data(), count);
      overwrite(piece, at::from_blob(staged.data(), piece.sizes(), at::dtype(dtype_)));
    }
    offset += count;
  });
}

StoredMap as_stored(const TensorMap& tensors) {
  StoredMap stored;
  for (const auto& [name, tensor] : tensors) stored.emplace(name, StoredTensor(tensor));
  return stored;
}

TensorMap read_all(const StoredMap& stored) {
  TensorMap tensors;
  for (const auto& [name, entry] : stored) tensors.emplace(name, entry.read());
  return tensors;
}

at::Tensor read_named(const StoredMap& stored, const std::string& name) {
  const auto found = stored.find(name);
  TORCH_CHECK(found != stored.end(), "it holds no \"", name, '"');
  return found->second.read();
}

}  // namespace hearth::detail
