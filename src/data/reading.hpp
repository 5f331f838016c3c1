// What all readers share: a folder's files, and the accounts of what was read.
#pragma once

#include <c10/util/Exception.h>
#include <hearth/detail/export.hpp>

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

namespace hearth::data::detail {

inline void add_once(std::vector<std::string>& names, const std::string& name) {
  if (std::ranges::find(names, name) == names.end()) names.push_back(name);
}

/// Files and folders, in the order of their names.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);

/// The file's name without .gz or .zst.
std::filesystem::path unpacked_name(const std::filesystem::path& file);

/// Of the unpacked name, in lower case and without the dot.
HEARTH_API std::string extension_of(const std::filesystem::path& file);

/// Calls `read`, and names the file if memory runs out.
template <class F>
auto within_memory(const std::filesystem::path& file, const F& read) {
  try {
    return read();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is reported below.
  } catch (const c10::Error& error) {
    // LibTorch's CPU allocator throws a plain error.
    if (error.msg().find("can't allocate memory") == std::string::npos) throw;
  }
  TORCH_CHECK_WITH(OutOfMemoryError, false, file.string(),
                   ": there is not enough memory to read this");
}

}  // namespace hearth::data::detail
