#pragma once

#include <hearth/detail/export.hpp>

#include <filesystem>
#include <string>

namespace hearth::models {

/// A whole text file as UTF-8. The file is UTF-8, or UTF-16 or UTF-32 with a byte order mark. The
/// mark is dropped and CRLF becomes LF, so the text is the same whichever system saved it. Bytes
/// that are not text are an error, which names the file and the line.
HEARTH_API std::string read_text(const std::filesystem::path& path);

}  // namespace hearth::models
