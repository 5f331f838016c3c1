#pragma once

#include <hearth/runtime/detail/replicas.hpp>

#include <filesystem>

namespace hearth {

/// Keeps other runs out of a checkpoint folder, for as long as it lives. The system holds the lock,
/// so it ends with the process, however that ends. `TrainingState` neither takes nor heeds it.
class HEARTH_API FolderLock {
 public:
  /// Makes the folder if need be, and the file `.lock` in it. Throws if another run holds the lock.
  /// Where the file system has no locks, it warns.
  explicit FolderLock(const std::filesystem::path& folder);
  /// One lock for all ranks of a `ProcessGroup`, which make it together. All throw, or none.
  FolderLock(const std::filesystem::path& folder, Ranks& ranks);

  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

 private:
  FolderLock() = default;
  /// Returns why the folder cannot be had, or nothing.
  std::string take(const std::filesystem::path& folder);

  int descriptor_ = -1;
};

}  // namespace hearth
