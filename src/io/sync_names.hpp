#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

namespace hearth::detail {

/// Makes the folder's new names last. Not every file system can.
inline void sync_names(const std::filesystem::path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

}  // namespace hearth::detail
