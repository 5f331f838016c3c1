#pragma once

#include <array>
#include <filesystem>
#include <fstream>
#include <future>
#include <memory>
#include <string>
#include <vector>

struct ZSTD_DCtx_s;

namespace hearth::data::detail {

/// A file's bytes, decompressed if it is zstd. That takes longer than any use of them, so a second
/// thread works a block ahead.
class ByteStream {
 public:
  explicit ByteStream(const std::filesystem::path& path);
  ByteStream(const ByteStream&) = delete;
  ByteStream& operator=(const ByteStream&) = delete;

  /// Fewer than `size` only at the end.
  size_t read(char* to, size_t size);

  [[noreturn]] void fail(const std::string& message) const;

  /// Whether a file with this beginning is zstd.
  static bool is_compressed(std::string_view start);

 private:
  bool refill();
  size_t decode(char* to, size_t size);
  void start_block();

  std::string name_;
  std::ifstream file_;
  std::vector<char> input_ = std::vector<char>(size_t{1} << 17);
  std::string_view unread_;
  std::shared_ptr<ZSTD_DCtx_s> zstd_;
  bool in_frame_ = false;
  std::array<std::vector<char>, 2> blocks_;  ///< The one being read, and the next.
  std::string_view decoded_;
  std::shared_future<size_t> next_;  ///< Last, so that its thread ends before the rest does.
};

}  // namespace hearth::data::detail
