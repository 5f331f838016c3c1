#pragma once

#include <hearth/runtime/ranks.hpp>

namespace hearth::detail {

// Released programs may spell them with `detail::`.
using Ranks = hearth::Ranks;
using Replicas = hearth::Replicas;

/// In this scope, `Replicas::of` finds nothing on this thread, so that a rank can work by itself.
class HEARTH_API Alone {
 public:
  Alone();
  ~Alone();
  Alone(const Alone&) = delete;
  Alone& operator=(const Alone&) = delete;
};

}  // namespace hearth::detail
