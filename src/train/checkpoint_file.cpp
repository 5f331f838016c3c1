#include "train/checkpoint_file.hpp"

#include "io/crc32.hpp"
#include "train/tensor_bytes.hpp"

namespace hearth::detail {
namespace {

constexpr const char* kVersionKey = "hearth.checkpoint";
constexpr const char* kVersion = "1";
constexpr const char* kChecksumKey = "hearth.crc32";

/// The kind of number is spelled here, since LibTorch's names for types are not ours to keep.
uint32_t checksum(const TensorMap& tensors) {
  uint32_t crc = 0;
  for (const auto& [name, tensor] : tensors) {
    std::string label = name + (tensor.is_floating_point() ? " f" : " i");
    for (const int64_t size : tensor.sizes()) label += ' ' + std::to_string(size);
    crc = crc32(bytes_of(packed(tensor)), crc32(label + '\n', crc));
  }
  return crc;
}

}  // namespace

void write_checkpoint(const std::filesystem::path& path, const TensorMap& tensors) {
  Safetensors content;
  for (const auto& [name, tensor] : tensors) {
    content.tensors[name] = tensor.layout() == at::kStrided ? tensor : tensor.to_dense();
  }
  content.metadata = {{kVersionKey, kVersion},
                      {kChecksumKey, std::to_string(checksum(content.tensors))}};
  write_safetensors(path, content);
}

CheckpointFile read_checkpoint(const std::filesystem::path& path) {
  Safetensors content = read_safetensors(path);
  TORCH_CHECK(content.metadata.contains(kVersionKey), path.string(),
              ": not a Hearth checkpoint; load_weights reads plain weights");
  TORCH_CHECK(content.metadata[kVersionKey] == kVersion, path.string(),
              ": the checkpoint has format version ", content.metadata[kVersionKey].substr(0, 20),
              ", and this Hearth reads up to version ", kVersion);
  const uint32_t found = checksum(content.tensors);
  TORCH_CHECK(content.metadata[kChecksumKey] == std::to_string(found), path.string(),
              ": the checkpoint is damaged: its checksum does not match");
  return {std::move(content.tensors), found};
}

}  // namespace hearth::detail
