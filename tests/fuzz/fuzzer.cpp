// The entry point for libFuzzer, which tools/fuzz.py builds and runs.
#include <fstream>

#include "fuzz/parsers.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::string parser = std::getenv("HEARTH_FUZZ_PARSER");
  static const std::string file = std::getenv("HEARTH_FUZZ_FILE");
  std::ofstream(file, std::ios::binary)
      .write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(size));
  const std::string error = hearth::testing::parse(parser, file);
  TORCH_CHECK(error.empty() || error.starts_with(file),
              "the error does not name the file: ", error);
  return 0;
}
