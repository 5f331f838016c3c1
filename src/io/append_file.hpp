#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace hearth::detail {

/// A file that only grows. A write that fails part way goes on from there at the next `flush`, so
/// no byte is lost or repeated. Errors name the file and the cause.
class AppendFile {
 public:
  explicit AppendFile(std::filesystem::path path) : path_(std::move(path)) {}

  /// Keeps the bytes for the next `flush`.
  void add(std::string_view bytes) { unwritten_ += bytes; }
  /// Opens the file by its name each time, since another may have replaced it, and makes it if it
  /// is missing. With `sync`, it waits until the disk has everything.
  void flush(bool sync = false);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  void require(bool succeeded) const;

  std::filesystem::path path_;
  std::string unwritten_;
};

}  // namespace hearth::detail
