// The text files of a model's folder.
#pragma once

#include <filesystem>
#include <string>

#include "io/json.hpp"

namespace hearth::detail {

/// The limits on a config, and on a tokenizer's files, in MiB.
inline constexpr size_t kLargestConfig = 16;
inline constexpr size_t kLargestTokenizer = 256;

/// The whole file. Throws, with the path and the cause, if it cannot be read.
std::string read_file(const std::filesystem::path& path, size_t limit_mib = kLargestConfig);

/// The JSON object in a file. Each error begins with the path.
Json read_json_object(const std::filesystem::path& path, size_t limit_mib = kLargestConfig);

}  // namespace hearth::detail
