#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/launch.hpp"

namespace hearth::detail {

struct Meeting {
  c10::intrusive_ptr<c10d::Store> store;  ///< Holds no keys of earlier attempts or groups.
  std::string own_address;                ///< At which the others can reach this rank.
};

/// Waits for all ranks. Throws c10::DistError after the timeout, on rank 0 with who is missing.
Meeting meet(const Launch& launch, std::chrono::milliseconds timeout);

}  // namespace hearth::detail
