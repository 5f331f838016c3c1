// The stored form of a TrainingState, which docs/formats.md describes.
#pragma once

#include <hearth/train/safetensors.hpp>

#include "train/stored_tensor.hpp"

namespace hearth::detail {

struct CheckpointFile {
  StoredMap tensors;
  uint32_t checksum = 0;
};

/// `keep` is that of `SaveStateOptions`.
HEARTH_API void write_checkpoint(const std::filesystem::path& path, const TensorMap& tensors,
                                 int64_t keep = 1);

/// Reads the file through once, and throws, naming it, unless it is whole and of a known version.
HEARTH_API CheckpointFile read_checkpoint(const std::filesystem::path& path);

}  // namespace hearth::detail
