#include <fmt/format.h>
#include <fmt/ranges.h>
#include <hearth/device/log.hpp>
#include <hearth/models/text_file.hpp>
#include <hearth/models/tokenizer.hpp>

#include <iostream>

#include "cli/commands.hpp"

namespace hearth::cli {

void run_tokenize(const TokenizeArguments& arguments) {
  const auto tokenizer = models::Tokenizer::load(arguments.model);
  const std::string text = models::read_text(
      arguments.path, {.keep_crlf = !arguments.crlf_as_lf, .encoding = arguments.encoding});
  if (!arguments.crlf_as_lf && text.find("\r\n") != std::string::npos) {
    detail::log(LogLevel::Warning, arguments.path +
                                       ": its CRLF line ends are tokenised as they are; "
                                       "--crlf-as-lf reads them as LF, as finetune_lm does");
  }
  const std::vector<int64_t> ids = tokenizer.encode(text, /*add_special_tokens=*/false);
  if (arguments.json) {
    std::cout << fmt::format("{{\"tokens\":{},\"ids\":[{}]}}\n", ids.size(), fmt::join(ids, ","));
  } else {
    std::cout << fmt::format("{}\n", fmt::join(ids, " "));
  }
}

}  // namespace hearth::cli
