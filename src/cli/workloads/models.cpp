#include "cli/workloads/dqn.hpp"
#include "cli/workloads/mamba2.hpp"
#include "cli/workloads/ppo.hpp"
#include "cli/workloads/tft.hpp"

namespace hearth::workloads {

std::shared_ptr<Workload> market_workload(const std::string& name, const Market& market) {
  if (name == "dqn") return std::make_shared<Dqn>(market);
  if (name == "ppo") return std::make_shared<Ppo>(market);
  if (name == "mamba2") return std::make_shared<Mamba2>(market);
  return std::make_shared<Tft>(market);
}

}  // namespace hearth::workloads
