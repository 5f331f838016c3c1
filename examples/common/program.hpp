// The `main` of each trainer and of the hearth command: arguments, errors and the exit status.
#pragma once

#include <CLI/CLI.hpp>
#include <c10/util/Exception.h>

#include <functional>
#include <iostream>

namespace example {

/// CLI11 2.1 would read a negative value of an unsigned option as a huge one.
inline void refuse_negative_unsigned(CLI::App& app) {
  const auto check = [](const std::string& value) {
    return value.find('-') == std::string::npos ? "" : value + " is negative; expected 0 or more";
  };
  for (CLI::Option* option : app.get_options()) {
    if (option->get_type_name().starts_with("UINT")) option->check(check);
  }
  for (CLI::App* command : app.get_subcommands(/*filter=*/nullptr))
    refuse_negative_unsigned(*command);
}

/// Lets `define` add options and callbacks, then parses and runs. Returns the exit status: 2 for
/// bad arguments and 1 for any other error, each reported on one line of standard error.
inline int run_program(const char* name, const char* description, int argc, char** argv,
                       const std::function<void(CLI::App&)>& define) noexcept {
  const auto fail = [&](std::string_view message, int status) {
    const std::string prefix = std::string(name) + ": ";
    if (message.starts_with(prefix)) message.remove_prefix(prefix.size());  // CLI11 may add it.
    std::cerr << prefix << message.substr(0, message.find('\n')) << '\n';
    return status;
  };
  try {
    CLI::App app(description, name);
    app.option_defaults()->always_capture_default();
    define(app);
    refuse_negative_unsigned(app);
    try {
      app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return app.exit(error);
      return fail(std::string(error.what()) + "; see --help", 2);
    }
    return std::cout.flush() ? 0 : fail("cannot write to standard output", 1);
  } catch (const c10::Error& error) {
    return fail(error.what_without_backtrace(), 1);
  } catch (const std::exception& error) {
    return fail(error.what(), 1);
  }
}

}  // namespace example
