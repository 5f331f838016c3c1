// The safetensors format, which Python's package of that name reads and writes.
#pragma once

#include <hearth/detail/export.hpp>
#include <hearth/train/tensor_map.hpp>

#include <filesystem>

namespace hearth {

/// The whole content of a safetensors file.
struct Safetensors {
  TensorMap tensors = {};  ///< Each has the name that the file's header gives it.
  /// The free text under the header's key `__metadata__`.
  std::map<std::string, std::string> metadata = {};
};

/// Reads onto the CPU. The header may take 16 MiB and a tensor 64 dimensions. All sizes and offsets
/// are checked against the file before any tensor is allocated. Errors name the file. The path
/// may also be a sharded model's index or folder, as for `load_weights`.
HEARTH_API Safetensors read_safetensors(const std::filesystem::path& path);

/// Takes dense tensors of any device and strides. The file is replaced atomically and synced.
HEARTH_API void write_safetensors(const std::filesystem::path& path, const Safetensors& content);

}  // namespace hearth
