#include <hearth/device/report.hpp>

#include "cli/hardware_flags.hpp"
#include "cli/program.hpp"

namespace {

struct InfoArguments {
  hearth::HardwareConfig config;
  std::optional<std::string> topology;
  bool json = false;
};

void info(const InfoArguments& arguments) {
  const hearth::HardwareInfo hardware =
      arguments.topology ? hearth::load_topology(*arguments.topology) : hearth::probe_hardware();
  const hearth::Settings settings = hearth::decide_settings(hardware, arguments.config);
  std::cout << (arguments.json ? hearth::hardware_report_json(hardware, settings) + '\n'
                               : hearth::hardware_report(hardware, settings));
}

}  // namespace

int main(int argc, char** argv) {
  InfoArguments arguments;
  return hearth::cli::run_program(
      "hearth", "Hardware-aware training for LibTorch.", argc, argv, [&](CLI::App& app) {
        app.set_version_flag("--version", HEARTH_VERSION);
        app.require_subcommand(1);
        CLI::App& command =
            *app.add_subcommand("info", "Print the machine, the settings and the reason for each");
        command.add_option_function<std::string>(
            "--topology", [&](const std::string& file) { arguments.topology = file; },
            "Describe the machine in this hwloc XML file instead");
        hearth::cli::add_hardware_flags(command, arguments.config);
        command.add_flag("--json", arguments.json, "Print one JSON object");
        command.callback([&] { info(arguments); });
      });
}
