#pragma once

#include <hearth/detail/export.hpp>

#include <filesystem>
#include <string>

namespace hearth::models {

struct ReadTextOptions {
  /// Otherwise CRLF becomes LF, so that the text is the same whichever system saved it.
  bool keep_crlf = false;
};

/// A whole text file as UTF-8. The file is UTF-8, or UTF-16 or UTF-32 with a byte order mark, and
/// the mark is dropped. Bytes that form no character are an error, which names the file and line.
HEARTH_API std::string read_text(const std::filesystem::path& path,
                                 const ReadTextOptions& options = {});

}  // namespace hearth::models
