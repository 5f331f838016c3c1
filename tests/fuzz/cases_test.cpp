// The files in tests/fuzz/cases, which are the fuzzer's seeds too. A folder's name is its parser,
// or that with a suffix. A file named bad-SOME-WORDS is refused with "some words" in the message.
#include "fuzz/parsers.hpp"
#include "support/common.hpp"

namespace hearth::testing {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRefused = "bad-";

/// Returns whether the file is one to refuse.
bool check_case(const std::string& parser, const fs::path& file) {
  SCOPED_TRACE(file.string());
  const TempFolder folder;
  const fs::path copy = folder.path() / "case";
  fs::copy_file(file, copy);
  const std::string error = parse(parser, copy);
  std::string name = file.stem();
  if (!name.starts_with(kRefused)) {
    EXPECT_EQ(error, "");
    return false;
  }
  std::ranges::replace(name, '-', ' ');
  EXPECT_THAT(error, ::testing::StartsWith(copy.string()));
  EXPECT_THAT(error, HasSubstr(name.substr(kRefused.size())));
  return true;
}

TEST(FuzzCases, EachParserReadsSomeAndRefusesTheOthersByName) {
  auto without_cases = kParsers;
  for (const fs::path& folder : fs::directory_iterator("tests/fuzz/cases")) {
    const std::string group = folder.filename();
    const std::string parser = group.substr(0, group.find('-'));
    without_cases.erase(parser);
    int read = 0;
    int refused = 0;
    for (const fs::path& file : fs::directory_iterator(folder)) {
      ++(check_case(parser, file) ? refused : read);
    }
    EXPECT_GT(read, 0) << group << " has no file to read";
    EXPECT_GT(refused, 0) << group << " has no file to refuse";
  }
  for (const auto& item : without_cases) ADD_FAILURE() << item.first << " has no folder";
}

}  // namespace
}  // namespace hearth::testing
