#include "data/reading.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <hearth/data/read_report.hpp>

#include <span>

#include "data/text_file.hpp"

namespace hearth::data {

std::string ReadReport::text() const {
  constexpr size_t kShown = 20;
  std::string lines;
  const auto list = [&](const char* title, std::span<const std::string> items,
                        const char* between) {
    if (items.empty()) return;
    lines +=
        fmt::format("{}{}", title, fmt::join(items.first(std::min(items.size(), kShown)), between));
    lines += items.size() > kShown ? fmt::format("{}and {} more\n", between, items.size() - kShown)
                                   : "\n";
  };
  list("Ignored files: ", ignored_files, ", ");
  list("Ignored columns: ", ignored_columns, ", ");
  if (ignored_rows > 0) {
    lines += fmt::format("Ignored {} row(s) of titles, comments or totals, the first at {}\n",
                         ignored_rows, first_ignored_row);
  }
  list("Warning: ", warnings, "\nWarning: ");
  return lines;
}

namespace detail {

namespace fs = std::filesystem;

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> entries(fs::directory_iterator(folder, error), {});
  TORCH_CHECK(!error, folder.string(), ": cannot list this folder: ", error.message());
  std::ranges::sort(entries);
  return entries;
}

fs::path unpacked_name(const fs::path& file) {
  const std::string last = normalized(file.extension().string());
  return last == "gz" || last == "zst" ? file.stem() : file.filename();
}

std::string extension_of(const fs::path& file) {
  return normalized(unpacked_name(file).extension().string());
}

}  // namespace detail
}  // namespace hearth::data
