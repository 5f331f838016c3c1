// Cuts text into words, which no token crosses.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "io/json.hpp"
#include "models/tokenizer/regex.hpp"

namespace hearth::detail {

/// Any number of Digits and Split steps, and then ByteLevel. Each step cuts the last one's pieces.
class PreTokenizer {
 public:
  explicit PreTokenizer(const Json& component);

  /// ICU's matchers hold state, so each call of `encode` makes a splitter of its own.
  class Splitter {
   public:
    using WordSink = std::function<void(std::u16string_view word)>;

    Splitter(const PreTokenizer& owner, WordSink sink);
    void split(std::string_view text);

   private:
    void apply(size_t step, std::u16string_view piece);

    const PreTokenizer& owner_;
    WordSink sink_;
    std::vector<std::unique_ptr<icu::RegexMatcher>> matchers_;
  };

 private:
  struct Step {
    Regex regex = nullptr;  ///< Null leaves the piece whole.
    bool keep_matches = true;
    bool keep_gaps = true;
    bool add_prefix_space = false;
  };

  static Step read_step(const Json& step);

  std::vector<Step> steps_;
};

}  // namespace hearth::detail
