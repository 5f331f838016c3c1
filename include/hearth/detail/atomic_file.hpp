#pragma once

#include <hearth/detail/export.hpp>

#include <filesystem>
#include <string_view>

namespace hearth::detail {

/// Writes `PATH.partial`, and on `commit` syncs it and renames it to PATH. So whatever happens,
/// PATH holds all of the old content or all of the new. Errors name the file and the cause.
class HEARTH_API AtomicFile {
 public:
  /// Makes missing folders. Throws if another writer has the same path open.
  explicit AtomicFile(const std::filesystem::path& path);
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::string_view bytes);
  /// Later writes replace the bytes from the start on.
  void rewind();
  void commit();

 private:
  void require(bool succeeded) const;

  std::string name_;
  std::filesystem::path target_;
  std::filesystem::path partial_;
  int descriptor_ = -1;
  size_t unsent_ = 0;  // bytes that the disk has not been asked to take yet
  bool committed_ = false;
};

}  // namespace hearth::detail
