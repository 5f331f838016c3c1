#include "fuzz/parsers.hpp"
#include "support/common.hpp"

namespace hearth::testing {
namespace {

/// They are the fuzzer's seeds too. A folder's name is its parser, or that with a suffix.
TEST(FuzzCases, AreReadOrRefusedByNameAsTheirNamesSay) {
  const TempFolder folder;
  int count = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator("tests/fuzz/cases")) {
    if (!entry.is_regular_file()) continue;
    const std::filesystem::path copy = folder.path() / std::to_string(++count);
    std::filesystem::copy_file(entry, copy);
    const std::string group = entry.path().parent_path().filename();
    const std::string error = parse(group.substr(0, group.find('-')), copy);
    if (entry.path().filename().string().starts_with("bad-")) {
      EXPECT_THAT(error, ::testing::StartsWith(copy.string())) << entry;
    } else {
      EXPECT_EQ(error, "") << entry;
    }
  }
  EXPECT_GE(count, 14);
}

}  // namespace
}  // namespace hearth::testing
