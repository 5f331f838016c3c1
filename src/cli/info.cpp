#include <hearth/device/report.hpp>

#include <iostream>

#include "cli/commands.hpp"

namespace hearth::cli {

void run_info(const InfoArguments& arguments) {
  const HardwareInfo hardware =
      arguments.topology ? load_topology(*arguments.topology) : probe_hardware();
  const Settings settings = decide_settings(hardware, arguments.hardware);
  std::cout << (arguments.json ? hardware_report_json(hardware, settings) + '\n'
                               : hardware_report(hardware, settings));
}

}  // namespace hearth::cli
