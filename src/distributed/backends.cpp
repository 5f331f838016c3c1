#include "distributed/backends.hpp"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#ifdef HEARTH_WITH_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

namespace hearth::detail {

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
  // They end in a struct of NCCL's, which is longer if LibTorch was built with a newer nccl.h.
  struct RoomyOptions : c10d::ProcessGroupNCCL::Options {
    std::array<char, 1024> room;
  };
  const auto options = c10::make_intrusive<RoomyOptions>();
  options->timeout = timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(
      c10::make_intrusive<c10d::PrefixStore>("nccl", meeting.store), launch.rank, launch.world_size,
      options);
#else
  return {};
#endif
}

}  // namespace hearth::detail
