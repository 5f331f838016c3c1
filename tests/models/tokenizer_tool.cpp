// The C++ side of test_tokenizer.py. It answers one JSON request on standard input.
#include <hearth/models/tokenizer.hpp>
#include <nlohmann/json.hpp>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: hearth_tokenizer_tool TOKENIZER < REQUEST\n";
    return 2;
  }
  const auto tokenizer = hearth::models::Tokenizer::load(argv[1]);
  const auto request = nlohmann::json::parse(std::cin);
  nlohmann::json answer{{"size", tokenizer.size()}};
  for (const auto& text : request.at("texts").get<std::vector<std::string>>()) {
    answer["ids"].push_back(tokenizer.encode(text, /*add_special_tokens=*/false));
    answer["with_special"].push_back(tokenizer.encode(text));
  }
  for (const auto& ids : request.at("ids").get<std::vector<std::vector<int64_t>>>()) {
    answer["decoded"].push_back(tokenizer.decode(ids));
    answer["without_special"].push_back(tokenizer.decode(ids, /*skip_special_tokens=*/true));
    hearth::models::StreamDecoder stream(tokenizer);
    std::string text;
    for (const int64_t id : ids) text += stream.add(id);
    answer["streamed"].push_back(text + stream.finish());
  }
  std::cout << answer << '\n';
}
