#include <hearth/runtime/detail/replicas.hpp>

#include <mutex>

namespace hearth {
namespace {

struct LiveReplicas {
  std::mutex mutex;
  std::vector<Replicas*> all;
};

/// Never freed, since a wrapper may be a static object too.
LiveReplicas& live_replicas() {
  static auto* const live = new LiveReplicas;
  return *live;
}

thread_local int alone_scopes = 0;

}  // namespace

Replicas::~Replicas() {
  const std::scoped_lock lock(live_replicas().mutex);
  std::erase(live_replicas().all, this);
}

void Replicas::announce() {
  const std::scoped_lock lock(live_replicas().mutex);
  live_replicas().all.push_back(this);
}

Replicas* Replicas::of(const std::vector<at::Tensor>& tensors) {
  if (alone_scopes > 0) return nullptr;
  const std::scoped_lock lock(live_replicas().mutex);
  for (Replicas* replicas : live_replicas().all) {
    if (replicas->holds_any(tensors)) return replicas;
  }
  return nullptr;
}

detail::Alone::Alone() { ++alone_scopes; }
detail::Alone::~Alone() { --alone_scopes; }

}  // namespace hearth
