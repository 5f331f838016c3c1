#include "models/files.hpp"

#include <array>
#include <fstream>

#include "data/reading.hpp"
#include "io/git_lfs.hpp"

namespace hearth::detail {

std::string read_file(const std::filesystem::path& path, size_t limit_mib) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 1 << 16> piece{};  // A pipe has no size to ask for.
  while (file.read(piece.data(), piece.size()).gcount() > 0) {
    text.append(piece.data(), file.gcount());
    TORCH_CHECK(text.size() <= limit_mib << 20, path.string(), ": the file is beyond the limit of ",
                limit_mib, " MiB");
  }
  TORCH_CHECK(file.eof() && !file.bad(), path.string(), ": ",
              std::generic_category().message(errno));
  return text;
}

Json read_json_object(const std::filesystem::path& path, size_t limit_mib) {
  return data::detail::within_memory(path, [&] {
    const std::string text = read_file(path, limit_mib);
    refuse_git_lfs_pointer(text, path.string());
    return parse_json_object(text, path.string());
  });
}

}  // namespace hearth::detail
