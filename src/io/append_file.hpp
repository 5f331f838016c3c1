#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace hearth::detail {

/// A file that only grows. A write that fails part way goes on from there at the next `flush`, so
/// no byte is lost or repeated. Errors name the file and the cause.
class AppendFile {
 public:
  /// Makes the file if it is missing.
  explicit AppendFile(std::filesystem::path path);
  ~AppendFile();
  AppendFile(const AppendFile&) = delete;
  AppendFile& operator=(const AppendFile&) = delete;

  /// Keeps the bytes for the next `flush`.
  void add(std::string_view bytes) { unwritten_ += bytes; }
  void flush();
  /// `flush`, and waits until the disk has everything.
  void sync();
  /// For when another file has taken this one's name. The next `flush` opens that.
  void close();

 private:
  void require(bool succeeded) const;

  std::filesystem::path path_;
  int descriptor_ = -1;
  std::string unwritten_;
};

}  // namespace hearth::detail
