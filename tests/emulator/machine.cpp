#include "emulator/machine.hpp"

#include <boost/context/fiber.hpp>

#include <algorithm>
#include <atomic>
#include <bit>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "emulator/traffic.hpp"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

namespace hearth::emulator {
namespace {

namespace context = boost::context;

constexpr size_t kStackBytes = size_t{256} << 10;
constexpr size_t kGuardBytes = 4096;
constexpr std::byte kGuard{0xfe};
constexpr int kMaxThreads = 1024;

std::atomic<int64_t> launches{0};

struct Stack {
  const void* bottom = nullptr;
  size_t size = 0;
};

/// Tells AddressSanitizer about a change of stack.
class StackSwitch {
 public:
  explicit StackSwitch([[maybe_unused]] Stack to, [[maybe_unused]] bool returns = true) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(returns ? &saved_ : nullptr, to.bottom, to.size);
#endif
  }

  /// Call this on the new stack. Returns the one that was left.
  static Stack finish([[maybe_unused]] const StackSwitch* resumed) {
    Stack from;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(resumed != nullptr ? resumed->saved_ : nullptr, &from.bottom,
                                    &from.size);
#endif
    return from;
  }

 private:
  [[maybe_unused]] void* saved_ = nullptr;
};

/// Thread t of every block reuses one stack.
struct BorrowedStack {
  int thread;

  [[nodiscard]] std::byte* memory() const {
    thread_local std::vector<std::unique_ptr<std::byte[]>> stacks(kMaxThreads);
    if (!stacks[thread]) stacks[thread] = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
    return stacks[thread].get();
  }
  [[nodiscard]] context::stack_context allocate() const {
    context::stack_context stack;
    stack.size = kStackBytes;
    stack.sp = memory() + kStackBytes;
    return stack;
  }
  static void deallocate(context::stack_context& /*stack*/) {}
};

using Combine = void (*)(void* const*, int);

class Block {
 public:
  Block(int threads, int shared_bytes)
      : threads_(threads),
        data_(threads),
        arrived_(size_t{11} * threads),
        memory_(shared_bytes + 2 * kGuardBytes) {}

  void run(const std::function<void(int64_t, void*)>& body, int64_t index) {
    std::ranges::fill(memory_, kGuard);
    std::fill(shared(), shared_end(), std::byte{0xff});
    for (Thread& thread : threads_) thread.state = State::New;
    const int count = static_cast<int>(threads_.size());
    for (next_ = 0; next_ < count && error_.empty();) {
      current_ = position(next_++);
      Thread& thread = threads_[current_];
      if (thread.state == State::New) start(thread, [&] { body(index, shared()); });
      if (thread.state != State::Ready) continue;
      const StackSwitch away({BorrowedStack{current_}.memory(), kStackBytes});
      thread.fiber = std::move(thread.fiber).resume();
      StackSwitch::finish(&away);
    }
    if (traffic_observer != nullptr) traffic_observer->on_rendezvous(0, count);
    const auto intact = [](std::byte b) { return b == kGuard; };
    if (!std::all_of(memory_.data(), shared(), intact) ||
        !std::all_of(shared_end(), shared_end() + kGuardBytes, intact)) {
      error_ = "a write overran shared memory";
    }
    if (error_.empty() &&
        std::ranges::any_of(threads_, [](const Thread& t) { return t.state != State::Done; })) {
      error_ = "deadlock: some threads wait at a barrier or an exchange that others never reach";
    }
    if (!error_.empty()) throw std::runtime_error("emulator: " + error_);
  }

  [[nodiscard]] int current() const { return current_; }
  [[nodiscard]] int size() const { return static_cast<int>(threads_.size()); }
  std::byte* shared() { return memory_.data() + kGuardBytes; }
  std::byte* shared_end() { return memory_.data() + memory_.size() - kGuardBytes; }

  /// `level` tells apart the rendezvous of groups that start at the same thread.
  void meet(int first, int width, int level, void* data, Combine combine) {
    threads_[current_].state = State::Waiting;
    threads_[current_].combine = combine;
    data_[current_] = data;
    int& arrived = arrived_[level * threads_.size() + first];
    if (++arrived == width) {
      arrived = 0;
      for (int t = first; t < first + width; ++t) {
        if (threads_[t].combine != combine) fail("the lanes of a group made different exchanges");
        threads_[t].state = State::Ready;
      }
      if (traffic_observer != nullptr) traffic_observer->on_rendezvous(first, width);
      if (combine != nullptr) combine(&data_[first], width);
      next_ = std::min(position(first), position(first + width - 1));
    }
    Thread& self = threads_[current_];
    const StackSwitch away(scheduler_stack_);
    self.scheduler = std::move(self.scheduler).resume();
    StackSwitch::finish(&away);
  }

 private:
  enum class State : uint8_t { New, Ready, Waiting, Done };

  struct Thread {
    State state = State::New;
    Combine combine = nullptr;
    context::fiber fiber;
    context::fiber scheduler;

    /// A fiber that is cut short unwinds into the scheduler, so it must go first.
    ~Thread() { const context::fiber unwound = std::move(fiber); }
  };

  /// A thread's place in the order, and the reverse of that mapping.
  [[nodiscard]] int position(int thread) const { return reverse_ ? size() - 1 - thread : thread; }

  template <class F>
  void start(Thread& thread, F body) {
    thread.state = State::Ready;
    thread.fiber = {std::allocator_arg, BorrowedStack{current_},
                    [this, &thread, body](context::fiber&& scheduler) {
                      scheduler_stack_ = StackSwitch::finish(nullptr);
                      thread.scheduler = std::move(scheduler);
                      try {
                        body();
                      } catch (const std::runtime_error& error) {
                        error_ = error.what();
                      }
                      thread.state = State::Done;
                      const StackSwitch away(scheduler_stack_, /*returns=*/false);
                      return std::move(thread.scheduler);
                    }};
  }

  bool reverse_ = options().reverse;
  int next_ = 0;
  int current_ = 0;
  std::string error_;
  Stack scheduler_stack_;
  std::vector<Thread> threads_;
  std::vector<void*> data_;
  std::vector<int> arrived_;
  std::vector<std::byte> memory_;
};

thread_local Block* block = nullptr;

}  // namespace

Options& options() {
  static Options current;
  return current;
}

int64_t launch_count() { return launches; }

void run_blocks(const std::function<void(int64_t, void*)>& body, int64_t first, int count,
                int threads, int shared_bytes) {
  if (options().fail_launches)
    throw std::runtime_error("emulator: no kernel image for this device");
  if (count < 1 || threads < 1 || threads > kMaxThreads)
    throw std::runtime_error("emulator: invalid launch");
  if (traffic_observer != nullptr)
    traffic_observer->on_launch(body.target_type(), threads, shared_bytes);
  Block running(threads, shared_bytes);
  block = &running;
  for (int i = 0; i < count; ++i)
    running.run(body, first + (options().reverse ? count - 1 - i : i));
  ++launches;
}

int thread_index() { return block->current(); }

bool is_shared(const void* address, size_t bytes) {
  const auto* begin = static_cast<const std::byte*>(address);
  return begin >= block->shared() && begin + bytes <= block->shared_end();
}

void fail(const char* message) { throw std::runtime_error(message); }

void rendezvous(int width, void* data, Combine combine) {
  const int first = block->current() & -width;
  if (!std::has_single_bit(static_cast<unsigned>(width)) || first + width > block->size()) {
    fail("a lane group does not fit its block");
  }
  block->meet(first, width, std::countr_zero(static_cast<unsigned>(width)), data, combine);
}

void barrier() { block->meet(0, block->size(), /*level=*/10, nullptr, nullptr); }

}  // namespace hearth::emulator
