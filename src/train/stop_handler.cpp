#include <hearth/train/stop_handler.hpp>
#include <hearth/train/train_step.hpp>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

namespace hearth {
namespace {

/// Where the ranks got different ones, the first counts.
constexpr std::array kStopSignals{SIGTERM, SIGINT};

/// What all live handlers share. A signal handler may touch only the atomics.
struct Signals {
  std::atomic<int> received{0};
  std::atomic<bool> interrupted{false};
  std::atomic<bool> answered{false};
  std::atomic<pid_t> process{0};
  std::mutex mutex;
  int handlers = 0;
  std::array<struct sigaction, kStopSignals.size()> earlier{};
};

constinit Signals signals;

void end_process(int number) {
  std::signal(number, SIG_DFL);
  std::raise(number);
  _exit(128 + number);  // A container's first process is not ended by a signal.
}

void on_signal(int number) {
  const bool forked_child = getpid() != signals.process;
  if (forked_child || (number == SIGINT && signals.interrupted.exchange(true))) end_process(number);
  signals.received = number;
}

void catch_signals() {
  const std::scoped_lock lock(signals.mutex);
  signals.process = getpid();
  if (signals.handlers++ > 0) return;
  signals.received = 0;
  signals.interrupted = false;
  signals.answered = false;
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART | SA_NODEFER;
  sigemptyset(&action.sa_mask);
  for (size_t i = 0; i < kStopSignals.size(); ++i)
    sigaction(kStopSignals.at(i), &action, &signals.earlier.at(i));
}

/// Returns the signal that no handler has answered, once the last of them is gone, or else 0.
int release_signals() {
  const std::scoped_lock lock(signals.mutex);
  if (--signals.handlers > 0) return 0;
  for (size_t i = 0; i < kStopSignals.size(); ++i)
    sigaction(kStopSignals.at(i), &signals.earlier.at(i), nullptr);
  return signals.answered ? 0 : signals.received.load();
}

int signal_of_any(Ranks& ranks, int own) {
  const at::Tensor counts = at::empty({std::ssize(kStopSignals)}, at::kLong);
  auto* count = counts.mutable_data_ptr<int64_t>();
  for (size_t i = 0; i < kStopSignals.size(); ++i) count[i] = own == kStopSignals.at(i) ? 1 : 0;
  ranks.start_sum(counts)();
  for (size_t i = 0; i < kStopSignals.size(); ++i) {
    if (count[i] > 0) return kStopSignals.at(i);
  }
  return 0;
}

}  // namespace

StopHandler::StopHandler() { catch_signals(); }

StopHandler::StopHandler(Ranks& ranks) : StopHandler() { ranks_ = &ranks; }

StopHandler::StopHandler(TrainStep& step, std::function<void()> save) : StopHandler() {
  step_ = &step;
  save_ = std::move(save);
  hook_ = step.on_step([this](const StepResult& /*result*/) { poll(); });
}

StopHandler::~StopHandler() {
  const int unanswered = release_signals();
  // An error that is on its way ends the run too, and should be seen.
  if (unanswered != 0 && std::uncaught_exceptions() == exceptions_) std::raise(unanswered);
}

bool StopHandler::poll() {
  if (stopped()) return true;
  Ranks* const ranks = step_ != nullptr ? step_->ranks() : ranks_;
  const int own = signals.received;
  const int agreed = ranks != nullptr ? signal_of_any(*ranks, own) : own;
  if (agreed == 0) return false;
  if (save_) save_();
  signal_ = agreed;
  signals.answered = true;
  return true;
}

}  // namespace hearth
