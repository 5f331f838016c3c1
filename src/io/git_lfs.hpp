#pragma once

#include <c10/util/Exception.h>

#include <string_view>

namespace hearth::detail {

/// Without Git LFS, a clone of a model has a few lines of text in place of each large file. `start`
/// is at least the first eight bytes of a file that cannot begin with this word.
inline void refuse_git_lfs_pointer(std::string_view start, const std::string& file) {
  TORCH_CHECK(!start.starts_with("version "), file,
              ": this is a Git LFS pointer and not the file itself; run git lfs pull");
}

}  // namespace hearth::detail
