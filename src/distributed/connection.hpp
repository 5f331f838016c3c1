// A group of more than one rank, on c10d.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "distributed/rendezvous.hpp"

namespace hearth::detail {

class HEARTH_API Connection {
 public:
  Connection(const Launch& launch, const ProcessGroupOptions& options);

  /// Runs an exchange. Gloo's errors are no c10::Error and say little, so they become a DistError.
  /// Any error leaves the ranks out of step, so later exchanges throw at once.
  void exchange(const char* what, const std::function<void()>& work);

  void give_up() { failed_ = true; }

  /// Lets the ranks finish their last exchange before any closes its sockets.
  void leave() noexcept;

  c10::intrusive_ptr<c10d::ProcessGroup> group;

 private:
  Launch launch_;
  std::chrono::milliseconds timeout_;
  Meeting meeting_;
  bool failed_ = false;
};

}  // namespace hearth::detail
