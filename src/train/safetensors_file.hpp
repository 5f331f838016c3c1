// The parts of reading and writing safetensors that weights and checkpoints are built from.
#pragma once

#include <hearth/train/safetensors.hpp>

#include "train/stored_tensor.hpp"

namespace hearth::detail {

using Metadata = std::map<std::string, std::string>;

/// A checked header. The files stay open as long as their tensors are kept.
struct StoredFile {
  StoredMap tensors;
  Metadata metadata;
};

StoredFile open_safetensors(const std::shared_ptr<const ByteSource>& source);

/// `Any` also takes the files of `torch.save`.
enum class Formats : std::uint8_t { Any, OnlySafetensors };

/// One file, the index of a sharded model, or a folder with either under its usual name.
HEARTH_API StoredFile open_model(const std::filesystem::path& path, Formats formats = Formats::Any);

using FileOrder = std::vector<std::pair<std::string, at::Tensor>>;

/// Throws, beginning with `file`, if the format cannot hold a tensor.
FileOrder in_file_order(const TensorMap& tensors, const std::string& file);

/// All that comes before the tensors' bytes, padded to `at_least` bytes.
HEARTH_API std::string header_of(const FileOrder& order, const Metadata& metadata,
                                 const std::string& file, size_t at_least = 0);

/// In quotes, on one line and of a length to read.
HEARTH_API std::string in_quotes(const std::string& text);

}  // namespace hearth::detail
