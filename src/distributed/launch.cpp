#include "distributed/launch.hpp"

#include "device/text.hpp"

namespace hearth::detail {
namespace {

class Variables {
 public:
  explicit Variables(const std::map<std::string, std::string>& all) : all_(all) {}

  [[nodiscard]] std::optional<std::string> text(const char* name) const {
    const auto found = all_.find(name);
    if (found == all_.end() || found->second.empty()) return std::nullopt;
    return found->second;
  }

  /// Leaves a `value` that is already set.
  void fill(std::optional<int>& value, const char* name) const {
    const auto written = text(name);
    if (value || !written) return;
    value = to_number<int>(*written);
    TORCH_CHECK(value, name, "=", *written, ": expected a whole number");
  }

 private:
  const std::map<std::string, std::string>& all_;
};

/// The first host of a list such as "rack[1-2]-gpu[03-05,9],login".
std::string first_host(std::string_view list) {
  std::string host;
  bool in_range = false;
  bool past_first = false;
  for (const char c : list) {
    if (c == '[' || c == ']') {
      in_range = c == '[';
      past_first = false;
    } else if (in_range && (c == '-' || c == ',')) {
      past_first = true;
    } else if (c == ',') {
      break;
    } else if (!past_first) {
      host += c;
    }
  }
  return host;
}

/// Jobs that share a host get different ports, below those that Linux hands out by itself.
int port_for(uint64_t job) {
  constexpr uint64_t kFirstPort = 20000;
  constexpr uint64_t kPorts = 10000;
  return static_cast<int>(kFirstPort + job % kPorts);
}

/// A batch script has the job's variables too, though a program that it starts without srun is
/// alone.
bool started_by_srun(const Variables& variables) {
  return variables.text("SLURM_PROCID") &&
         (variables.text("SLURM_STEP_NUM_TASKS") || variables.text("MASTER_ADDR"));
}

void fill_from_slurm(ProcessGroupOptions& o, const Variables& variables) {
  variables.fill(o.rank, "SLURM_PROCID");
  variables.fill(o.world_size, "SLURM_STEP_NUM_TASKS");
  variables.fill(o.world_size, "SLURM_NTASKS");
  variables.fill(o.local_rank, "SLURM_LOCALID");
  for (const char* name : {"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"}) {
    if (const auto hosts = variables.text(name); hosts && !o.address)
      o.address = first_host(*hosts);
  }
  // Each step of a job has its own port, far from those of the jobs that were submitted next.
  constexpr uint64_t kStepStride = 3821;  // It shares no factor with the number of ports.
  const auto job = to_number<uint32_t>(variables.text("SLURM_JOB_ID").value_or(""));
  const auto step = to_number<uint32_t>(
      variables.text("SLURM_STEP_ID").value_or(variables.text("SLURM_STEPID").value_or("")));
  if (job && !o.port) o.port = port_for(*job + step.value_or(0) * kStepStride);
}

/// The names of the variables that one kind of mpirun sets.
struct MpiNames {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

constexpr MpiNames kOpenMpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                            "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr MpiNames kMpich{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};

/// Within a Slurm job, mpirun starts its daemons with srun, whose variables then count those. srun
/// itself may set PMI_RANK, but not MPICH's local rank.
const MpiNames* mpirun_of(const Variables& variables) {
  if (variables.text(kOpenMpi.rank)) return &kOpenMpi;
  const bool mpich = variables.text(kMpich.rank) &&
                     (variables.text(kMpich.local_rank) || !started_by_srun(variables));
  return mpich ? &kMpich : nullptr;
}

void fill_from_mpirun(ProcessGroupOptions& o, const Variables& variables, const MpiNames& names) {
  variables.fill(o.rank, names.rank);
  variables.fill(o.world_size, names.size);
  variables.fill(o.local_rank, names.local_rank);
  std::optional<int> on_this_host;
  variables.fill(on_this_host, names.local_size);
  if (!o.address && on_this_host && on_this_host == o.world_size) o.address = "127.0.0.1";
  if (const auto job = variables.text("PMIX_NAMESPACE"); job && !o.port)
    o.port = port_for(std::hash<std::string>()(*job));
}

}  // namespace

Launch find_launch(const ProcessGroupOptions& options,
                   const std::map<std::string, std::string>& environment) {
  const Variables variables(environment);
  ProcessGroupOptions o = options;
  if (o.world_size == 1 && o.rank.value_or(0) == 0) return {};
  const bool own_address = o.address || o.port;
  variables.fill(o.rank, "RANK");
  variables.fill(o.world_size, "WORLD_SIZE");
  variables.fill(o.local_rank, "LOCAL_RANK");
  variables.fill(o.port, "MASTER_PORT");
  if (!o.address) o.address = variables.text("MASTER_ADDR");
  if (const MpiNames* names = mpirun_of(variables); names != nullptr && !o.rank)
    fill_from_mpirun(o, variables, *names);
  if (!o.rank && started_by_srun(variables)) fill_from_slurm(o, variables);
  if (!o.rank && o.world_size.value_or(1) == 1) return {};

  TORCH_CHECK(o.rank && o.world_size, "ProcessGroup: ", o.rank ? "WORLD_SIZE" : "RANK",
              " is missing; give both a rank and a world size, or neither");
  TORCH_CHECK(*o.rank >= 0 && *o.rank < *o.world_size, "ProcessGroup: the rank is ", *o.rank,
              "; expected 0 or more, and less than the world size of ", *o.world_size);
  TORCH_CHECK(o.local_rank.value_or(0) >= 0, "ProcessGroup: the local rank is negative");
  if (o.world_size == 1) return {};
  TORCH_CHECK(o.address, "ProcessGroup: ", *o.world_size,
              " ranks need an address to meet at; set MASTER_ADDR to rank 0's");
  const int port = o.port.value_or(29500);
  TORCH_CHECK(port >= 1 && port <= 65535, "ProcessGroup: the port is ", port,
              "; expected 1 to 65535");
  const bool agent = !own_address && variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  return {*o.rank, *o.world_size, o.local_rank, *o.address, port, o.rank == 0 && !agent};
}

}  // namespace hearth::detail
