// Who this process is in its job, from the options and the launcher's variables.
#pragma once

#include <hearth/distributed/process_group.hpp>

#include <map>

namespace hearth::detail {

struct Launch {
  int rank = 0;
  int world_size = 1;
  std::optional<int> local_rank = {};
  std::string address = {};
  int port = 0;
  bool hosts_store = false;  ///< False on rank 0 too where torchrun's agent has the store.
};

/// Throws for a value that is missing, malformed or out of range.
HEARTH_API Launch find_launch(const ProcessGroupOptions& options,
                              const std::map<std::string, std::string>& environment);

}  // namespace hearth::detail
