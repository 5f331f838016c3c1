// Runs the ROCm branch of src/runtime/torch_gpu.cpp, on the stand-in of fake_hip.hpp.
#include <c10/core/impl/FakeGuardImpl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#define HEARTH_TORCH_HIP
#include "runtime/torch_gpu.cpp"  // NOLINT(bugprone-suspicious-include)

namespace hearth::testing {
namespace {

using fake_hip::state;

class GraphRecorderOnHip : public ::testing::Test {
 protected:
  inline static const c10::Device kCard{c10::kCUDA, 0};

  void SetUp() override { real_ = guards().exchange(&fake_); }
  void TearDown() override { guards() = real_; }

 private:
  static std::atomic<const c10::impl::DeviceGuardImplInterface*>& guards() {
    return c10::impl::device_guard_impl_registry[static_cast<size_t>(c10::kCUDA)];
  }

  c10::impl::FakeGuardImpl<c10::kCUDA> fake_;
  const c10::impl::DeviceGuardImplInterface* real_ = nullptr;
};

TEST_F(GraphRecorderOnHip, NeverUsesAStreamAgainWhoseCaptureFailed) {
  for (int round = 0; round < 3; ++round) {
    detail::GraphRecorder recorder(kCard);
    EXPECT_THAT([&] { recorder.record(fake_hip::synchronize); },
                ::testing::ThrowsMessage<c10::Error>(::testing::HasSubstr("not permitted")));
    EXPECT_THROW(recorder.record([] {}), c10::Error);
    EXPECT_FALSE(state.generators_recording);
    EXPECT_EQ(state.pools_recording, 0);
  }
  detail::GraphRecorder(kCard).record([] {})();
  EXPECT_EQ(state.replays, 1);
  EXPECT_EQ(state.invalid.size(), 3);
  EXPECT_EQ(state.captures_on_invalid_streams, 0);
}

TEST_F(GraphRecorderOnHip, KeepsItsStreamForTheNextAfterAnErrorOnTheHost) {
  std::optional<c10::Stream> first;
  {
    detail::GraphRecorder recorder(kCard);
    first = recorder.stream();
    EXPECT_THROW(recorder.record([] { throw std::range_error("the model's own"); }),
                 std::range_error);
  }
  EXPECT_EQ(detail::GraphRecorder(kCard).stream(), first);
}

}  // namespace
}  // namespace hearth::testing
