#pragma once

#include <array>
#include <random>
#include <string>

namespace example {

/// Sentences from a small grammar, the same on every run. Each ends by repeating its subject, which
/// only attention can get right.
inline std::string generated_text() {
  const std::array subjects{"the fox",   "a heron",   "the miller",
                            "my sister", "an old ox", "the baker"};
  const std::array verbs{"carries", "paints", "hides", "counts", "finds", "mends"};
  const std::array objects{"two apples", "the kettle", "a red boat", "some bread", "nine stones"};
  std::mt19937 random(1);
  const auto any = [&](const auto& words) {
    return std::string(words.at(random() % words.size()));
  };
  std::string text;
  while (text.size() < 200'000) {
    const std::string subject = any(subjects);
    text += subject + ' ' + any(verbs) + ' ';
    text += any(objects) + ", says " + subject + ".\n";
  }
  return text;
}

}  // namespace example
