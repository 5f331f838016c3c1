#pragma once

#include <hearth/detail/export.hpp>

#include <filesystem>
#include <string>

namespace hearth::models {

/// The options of `read_text`.
struct ReadTextOptions {
  /// Whether CRLF stays. Otherwise it becomes LF, so that the text is the same whichever system
  /// saved it.
  bool keep_crlf = false;
  /// The file's encoding, such as "windows-1252". Without it, the file must be in a form of
  /// Unicode.
  std::string encoding = {};
};

/// Returns a whole text file as UTF-8, without a byte order mark. It may be compressed with gzip or
/// zstd. Bytes that form no character are an error, which names the file and line.
HEARTH_API std::string read_text(const std::filesystem::path& path,
                                 const ReadTextOptions& options = {});

}  // namespace hearth::models
