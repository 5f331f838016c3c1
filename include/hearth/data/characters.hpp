#pragma once

#include <ATen/core/Tensor.h>
#include <hearth/detail/export.hpp>

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace hearth::data {

/// A text as a sequence of character ids, for character-level models.
struct Characters {
  std::vector<std::string> alphabet;  ///< Each id's character, in the order of first appearance.
  at::Tensor ids;  ///< The text: [N], in the smallest of uint8, int16 and int32 that fits.
};

/// Reads a text file, which may be compressed. With an `encoding`, or in any form of Unicode, the
/// alphabet is UTF-8. Otherwise it keeps the file's own bytes. Line endings stay as they are.
HEARTH_API Characters read_characters(const std::filesystem::path& file,
                                      const std::string& encoding = {});

/// Does the same for a text in memory.
HEARTH_API Characters to_characters(std::string_view text);

}  // namespace hearth::data
