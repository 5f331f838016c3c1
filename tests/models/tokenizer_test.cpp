// test_tokenizer.py compares with `tokenizers`. This has what only C++ can ask.
#include <hearth/device/log.hpp>
#include <hearth/models/text_file.hpp>
#include <hearth/models/tokenizer.hpp>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

using models::read_text;
using models::StreamDecoder;
using models::Tokenizer;
using ::testing::ElementsAre;
using namespace std::string_view_literals;

/// The ids 1 to 3 are the three bytes of "€".
Tokenizer euro_tokenizer() {
  TempFolder folder;
  folder.write("tokenizer.json", R"({
    "model": {"type": "BPE", "vocab": {"a": 0, "â": 1, "Ĥ": 2, "¬": 3, "aâ": 4}, "merges": ["a â"]},
    "added_tokens": [{"id": 5, "content": "<end>", "special": true, "normalized": false,
                      "single_word": false, "lstrip": false, "rstrip": false}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "decoder": {"type": "ByteLevel"}})");
  return Tokenizer::load(folder.path());
}

TEST(StreamDecoder, HoldsBackOnlyAnUnfinishedCharacter) {
  StreamDecoder stream(euro_tokenizer());
  EXPECT_EQ(stream.add(4), "a");
  EXPECT_EQ(stream.add(2), "");
  EXPECT_EQ(stream.add(99), "");
  EXPECT_EQ(stream.add(3), "€");
  EXPECT_EQ(stream.add(3), "\uFFFD");
  EXPECT_EQ(stream.add(1), "");
  EXPECT_EQ(stream.finish(), "\uFFFD");
  EXPECT_EQ(stream.finish(), "");
  EXPECT_EQ(stream.add(5), "<end>");
  EXPECT_EQ(StreamDecoder(euro_tokenizer(), /*skip_special_tokens=*/true).add(5), "");
}

TEST(Tokenizer, LooksUpTokensAndPassesOverUnknownIds) {
  const Tokenizer tokenizer = euro_tokenizer();
  EXPECT_EQ(tokenizer.token_id("aâ"), 4);
  EXPECT_EQ(tokenizer.token_id("<end>"), 5);
  EXPECT_EQ(tokenizer.token_id("b"), std::nullopt);
  EXPECT_EQ(tokenizer.decode(std::vector<int64_t>{-100, 0, 6, int64_t{1} << 32}), "a");
}

TEST(Tokenizer, NamesAnInvalidByteAndWarnsOnceOfDroppedOnes) {
  const Tokenizer tokenizer = euro_tokenizer();
  EXPECT_ERROR(tokenizer.encode("a€\xE9 a"), "0xE9 at offset 4");
  std::vector<std::string> warnings;
  set_log_sink([&](LogLevel, std::string_view message) { warnings.emplace_back(message); });
  EXPECT_THAT(tokenizer.encode("abc"), ElementsAre(0));
  EXPECT_THAT(tokenizer.encode("d€"), ElementsAre(1, 2, 3));
  set_log_sink({});
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("0x62, so it is dropped")));
}

TEST(ReadText, GivesOneTextHoweverItWasSaved) {
  TempFolder folder;
  for (const std::string_view bytes :
       {"€\n\r"sv, "\xEF\xBB\xBF€\r\n\r"sv, "\xFF\xFE\xAC\x20\r\0\n\0\r\0"sv,
        "\xFE\xFF\x20\xAC\0\n\0\r"sv}) {
    EXPECT_EQ(read_text(folder.write("text", bytes)), "€\n\r");
  }
  EXPECT_EQ(read_text(folder.write("text", "+/v8\r\n"), {.keep_crlf = true}), "+/v8\r\n");
  EXPECT_EQ(read_text(folder.write("text", "")), "");
}

TEST(ReadText, NamesTheLineThatIsNotText) {
  TempFolder folder;
  EXPECT_ERROR(read_text(folder.write("latin", "one\ncaf\xE9 two\n")), "latin:2: the byte 0xE9");
  EXPECT_ERROR(read_text(folder.write("cut", "\n\n\xE2\x82")), "cut:3: the byte 0xE2");
  EXPECT_ERROR(read_text(folder.write("odd", "\xFF\xFE\n\0x"sv)), "odd:2: the byte 0x78");
  EXPECT_EQ(read_text(folder.path() / "latin", {.encoding = "latin1"}), "one\ncafé two\n");
  EXPECT_ERROR(read_text(folder.write("packed", "\x1F\x8B\x08\0\0\0"sv)),
               "cut short within its gzip");
  EXPECT_ERROR(read_text(folder.path()), "this is a folder");
  EXPECT_ERROR(read_text(folder.path() / "absent"), "absent: cannot open");
}

}  // namespace
}  // namespace hearth::testing
