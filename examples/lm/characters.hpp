// A text as a sequence of character ids.
#pragma once

#include <torch/types.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

namespace example {

struct Characters {
  /// A UTF-8 sequence is one character. In any other encoding each byte is.
  explicit Characters(std::string_view text) {
    std::map<std::string_view, int32_t> known;
    std::vector<int32_t> sequence;
    while (!text.empty()) {
      size_t size = 1;
      const auto byte = [&](size_t i) { return static_cast<unsigned char>(text[i]); };
      while (byte(0) >= 0xc0 && size < std::min<size_t>(text.size(), 4) && byte(size) >> 6 == 2)
        ++size;
      const auto [entry, added] = known.try_emplace(text.substr(0, size), alphabet.size());
      if (added) alphabet.emplace_back(entry->first);
      sequence.push_back(entry->second);
      text.remove_prefix(size);
    }
    ids = at::tensor(sequence, at::kInt);
  }

  std::vector<std::string> alphabet;
  at::Tensor ids;
};

inline std::string read_text(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, path, ": cannot open this file");
  TORCH_CHECK(!std::filesystem::is_directory(path), path, ": this is a folder, not a file");
  std::string text(std::istreambuf_iterator<char>(file), {});
  TORCH_CHECK(text.find('\0') == std::string::npos, path,
              ": the file is binary or UTF-16; expected UTF-8 text");
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  return text;
}

}  // namespace example
