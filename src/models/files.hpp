// The text files of a model's folder.
#pragma once

#include <filesystem>
#include <string>

#include "io/json.hpp"

namespace hearth::detail {

/// The whole file. Throws, with the path and the cause, if it cannot be read.
std::string read_file(const std::filesystem::path& path);

/// The JSON object in a file. Each error begins with the path.
Json read_json_object(const std::filesystem::path& path);

}  // namespace hearth::detail
