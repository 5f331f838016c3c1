#include "distributed/backends.hpp"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#ifdef HEARTH_WITH_NCCL
#include <torch/csrc/cuda/nccl.h>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace hearth::detail {

static_assert(gloo::kHoldsNoGlooObject<c10d::ProcessGroupGloo> &&
                  gloo::kHoldsNoGlooObject<c10d::ProcessGroupGloo::Options>,
              "this LibTorch's ProcessGroupGloo cannot be made without Gloo's own headers");

void check_nccl_header(NcclVersion of_hearth, NcclVersion of_libtorch) {
  TORCH_CHECK(of_hearth >= of_libtorch, "Hearth was compiled with the header of NCCL or RCCL ",
              of_hearth.first, ".", of_hearth.second, ", but LibTorch with that of ",
              of_libtorch.first, ".", of_libtorch.second,
              ". Build Hearth with HEARTH_NCCL_INCLUDE_DIR set to the folder of the later one, "
              "or set the option nccl = false to use Gloo");
}

c10::intrusive_ptr<c10d::Backend> make_gloo(const Meeting& meeting, const Launch& launch,
                                            std::chrono::milliseconds timeout) {
  using c10d::ProcessGroupGloo;
  const auto options = ProcessGroupGloo::Options::create(timeout);
  const char* interfaces = std::getenv("GLOO_SOCKET_IFNAME");
  std::istringstream names(interfaces != nullptr ? interfaces : "");
  for (std::string name; std::getline(names, name, ',');) {
    options->devices.push_back(ProcessGroupGloo::createDeviceForInterface(name));
  }
  if (options->devices.empty()) {
    options->devices.push_back(ProcessGroupGloo::createDeviceForHostname(meeting.own_address));
  }
  return c10::make_intrusive<ProcessGroupGloo>(
      c10::make_intrusive<c10d::PrefixStore>("gloo", meeting.store), launch.rank, launch.world_size,
      options);
}

c10::intrusive_ptr<c10d::Backend> make_nccl([[maybe_unused]] const Meeting& meeting,
                                            [[maybe_unused]] const Launch& launch,
                                            [[maybe_unused]] std::chrono::milliseconds timeout) {
#ifdef HEARTH_WITH_NCCL
  const uint64_t theirs = torch::cuda::nccl::version();  // major << 32 | minor << 16 | patch
  check_nccl_header({NCCL_MAJOR, NCCL_MINOR}, {theirs >> 32, theirs >> 16 & 0xffffU});
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(
      c10::make_intrusive<c10d::PrefixStore>("nccl", meeting.store), launch.rank, launch.world_size,
      options);
#else
  return {};
#endif
}

}  // namespace hearth::detail
