#include "models/files.hpp"

#include <fstream>

#include "io/git_lfs.hpp"

namespace hearth::detail {

std::string read_file(const std::filesystem::path& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  TORCH_CHECK(!error, path.string(), ": ", error.message());
  std::string text(size, '\0');
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file.read(text.data(), std::ssize(text)), path.string(), ": ",
              std::generic_category().message(errno));
  return text;
}

Json read_json_object(const std::filesystem::path& path) {
  const std::string text = read_file(path);
  refuse_git_lfs_pointer(text, path.string());
  return parse_json_object(text, path.string());
}

}  // namespace hearth::detail
