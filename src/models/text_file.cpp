#include <hearth/models/text_file.hpp>

#include "data/reading.hpp"
#include "data/text_stream.hpp"

namespace hearth::models {
namespace {

void turn_crlf_into_lf(std::string& text) {
  size_t kept = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\r' || text[i + 1] != '\n') text[kept++] = text[i];
  }
  text.resize(kept);
}

}  // namespace

std::string read_text(const std::filesystem::path& path, const ReadTextOptions& options) {
  return data::detail::within_memory(path, [&] {
    data::detail::TextStream stream(path, options.encoding, data::detail::LegacyText::Refuse);
    std::string text;
    while (stream.read(text)) {
      TORCH_CHECK(text.size() <= INT32_MAX, path.string(),
                  ": the text is beyond the limit of 2 GiB");
    }
    if (!options.keep_crlf) turn_crlf_into_lf(text);
    return text;
  });
}

}  // namespace hearth::models
