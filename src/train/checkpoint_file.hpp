// The stored form of a TrainingState, which docs/formats.md describes.
#pragma once

#include <hearth/train/safetensors.hpp>

namespace hearth::detail {

struct CheckpointFile {
  TensorMap tensors;
  uint32_t checksum = 0;
};

HEARTH_API void write_checkpoint(const std::filesystem::path& path, const TensorMap& tensors);

/// Throws, naming the file, unless it is whole and of a known version.
HEARTH_API CheckpointFile read_checkpoint(const std::filesystem::path& path);

}  // namespace hearth::detail
