// torchrun's store outlives a restart, and its count of restarts differs between hosts, so neither
// tells old keys from new. Each rank therefore greets with a random name, and rank 0 answers under
// that name with a random prefix for all further keys. An answer to a dead rank's name goes unread.
#include "distributed/rendezvous.hpp"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <numeric>
#include <random>
#include <thread>

#include "distributed/addresses.hpp"

namespace hearth::detail {
namespace {

using c10::str;
using Clock = std::chrono::steady_clock;

std::string random_name() {
  std::random_device device;
  return str("hearth/", device(), '-', device(), '-', device());
}

class Handshake {
 public:
  Handshake(const Launch& launch, std::chrono::milliseconds timeout)
      : launch_(launch), timeout_(timeout), address_(resolve(launch.address)) {}

  Meeting run() {
    while (true) {
      try {
        connect();
        const std::string prefix = launch_.rank == 0 ? welcome_all() : greet();
        store_->setTimeout(timeout_);
        return {c10::make_intrusive<c10d::PrefixStore>(prefix, store_), address_towards(address_)};
      } catch (const c10::DistNetworkError&) {
        // Rank 0 is not there yet, or this was the store of a group that was just closing.
        if (launch_.hosts_store) throw;
        pause("found no store");
      }
    }
  }

 private:
  void connect() {
    c10d::TCPStoreOptions options;
    options.port = static_cast<uint16_t>(launch_.port);
    options.isServer = launch_.hosts_store;
    options.waitWorkers = false;
    options.timeout = timeout_;
    if (launch_.hosts_store) {
      options.masterListenFd = listen_on(address_, launch_.port);
    } else {
      // The store's own attempts fill the log, and go on for twice the timeout.
      while (!accepts(address_, launch_.port)) pause("found no store");
    }
    store_ = c10::make_intrusive<c10d::TCPStore>(address_, options);
  }

  static std::string greeting_key(int rank) { return str("hearth/greeting/", rank); }

  std::string greet() {
    const std::string name = random_name();
    store_->set(greeting_key(launch_.rank), name);
    while (!store_->check({name})) pause("got no answer from rank 0");
    const std::string prefix = store_->get_to_str(name);
    const std::string size = store_->get_to_str(prefix + "/size");
    TORCH_CHECK_WITH(DistError, size == std::to_string(launch_.world_size), "ProcessGroup: rank ",
                     launch_.rank, " has a world size of ", launch_.world_size, ", but rank 0 of ",
                     size);
    store_->set(str(prefix, "/here/", launch_.rank), "");
    while (!store_->check({prefix + "/complete"})) pause("did not see all ranks arrive");
    return prefix;
  }

  std::string welcome_all() {
    const std::string prefix = random_name();
    store_->set(prefix + "/size", std::to_string(launch_.world_size));
    std::vector<int> missing(launch_.world_size - 1);
    std::iota(missing.begin(), missing.end(), 1);
    const auto has_arrived = [&](int rank) {
      if (store_->check({str(prefix, "/here/", rank)})) return true;
      const std::string key = greeting_key(rank);
      if (store_->check({key})) store_->set(store_->get_to_str(key), prefix);
      return false;
    };
    for (std::erase_if(missing, has_arrived); !missing.empty();
         std::erase_if(missing, has_arrived)) {
      pause("did not see rank " + c10::Join(", ", missing) + " arrive");
    }
    store_->set(prefix + "/complete", "");
    return prefix;
  }

  void pause(const std::string& failure) const {
    TORCH_CHECK_WITH(DistError, Clock::now() < start_ + timeout_, "ProcessGroup: rank ",
                     launch_.rank, " of ", launch_.world_size, " ", failure, " at ",
                     launch_.address, " port ", launch_.port, " within ",
                     std::chrono::duration<double>(timeout_).count(), " s");
    // Quick at first, and then light on a store that thousands of ranks are asking.
    std::this_thread::sleep_for(
        std::min<Clock::duration>(std::chrono::milliseconds(2) + (Clock::now() - start_) / 20,
                                  std::chrono::milliseconds(500)));
  }

  const Launch& launch_;
  std::chrono::milliseconds timeout_;
  std::string address_;
  Clock::time_point start_ = Clock::now();
  c10::intrusive_ptr<c10d::Store> store_;
};

}  // namespace

Meeting meet(const Launch& launch, std::chrono::milliseconds timeout) {
  return Handshake(launch, timeout).run();
}

}  // namespace hearth::detail
