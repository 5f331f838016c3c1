// A ProcessGroup of one opens nothing, so this connects by hand. One card is then enough for NCCL.
#include "distributed/connection.hpp"
#include "support/common.hpp"

namespace hearth::testing {
namespace {

TEST(OneRank, ExchangesThroughTheBackEndOfItsDevice) {
  const ScopedVariable loopback_only("NCCL_SOCKET_IFNAME", "lo");
  detail::Connection connection({.address = "127.0.0.1", .hosts_store = true},
                                {.timeout = std::chrono::seconds(60)});
  c10d::ProcessGroup& group = *connection.group;
  EXPECT_EQ(group.getBackend(test_device().type())->getBackendName(),
            test_device().is_cuda() ? "nccl" : "gloo");

  const Tensor values = at::arange(1000.0, at::device(test_device()));
  std::vector<Tensor> own{values.clone()};
  std::vector<std::vector<Tensor>> gathered{{at::zeros_like(values)}};
  group.allreduce(own)->wait();
  group.allgather(gathered, own)->wait();
  EXPECT_TRUE(close(gathered[0][0], values, 0));
  connection.leave();
}

}  // namespace
}  // namespace hearth::testing
