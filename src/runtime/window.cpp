#include "runtime/window.hpp"

#include <mutex>
#include <ranges>
#include <unordered_set>

namespace hearth::detail {
namespace {

struct LiveWindows {
  std::mutex mutex;
  std::vector<Window*> all;
  int64_t departures = 0;
  int64_t calls = 0;
};

/// Only the most recently used neighbours' buffers are copied, or many models would cost their
/// square.
constexpr size_t kNeighboursCopied = 4;

thread_local Window* window_in_call = nullptr;

/// Never freed, since a step may be a static object too.
LiveWindows& live_windows() {
  static auto* const live = new LiveWindows;
  return *live;
}

}  // namespace

Window::Window(std::vector<at::Tensor> held, Buffers buffers)
    : held_(std::move(held)), buffers_(std::move(buffers)) {
  const std::scoped_lock lock(live_windows().mutex);
  last_call_ = ++live_windows().calls;
  live_windows().all.push_back(this);
}

Window::~Window() {
  const std::scoped_lock lock(live_windows().mutex);
  std::erase(live_windows().all, this);
  if (!buffers_.small.empty()) ++live_windows().departures;
}

int64_t Window::departures() {
  const std::scoped_lock lock(live_windows().mutex);
  return live_windows().departures;
}

bool Window::is_neighbour(const Window& other) const {
  return &other != this && other.thread_ == thread_;
}

void Window::put_aside() {
  for (const at::Tensor& weight : held_) {
    if (aside_.contains(weight.unsafeGetTensorImpl())) continue;
    aside_[weight.unsafeGetTensorImpl()] = {weight, std::exchange(weight.mutable_grad(), {})};
  }
}

void Window::take_back(const std::vector<at::Tensor>& except) {
  std::unordered_set<const void*> kept;
  for (const at::Tensor& weight : except) kept.insert(weight.unsafeGetTensorImpl());
  std::erase_if(aside_, [&](const auto& item) {
    if (kept.contains(item.first)) return false;
    item.second.first.mutable_grad() = item.second.second;
    return true;
  });
}

void Window::restore_if(const BufferSnapshot& snapshot, const at::Tensor& flag) const {
  if (!flag.is_cpu() || recording) return snapshot.restore_if(flag);
  if (*flag.const_data_ptr<float>() != 0) snapshot.restore();
}

void Window::close(const at::Tensor& skipped) {
  const std::optional<BufferSnapshot> start = std::exchange(at_start_, std::nullopt);
  if (start && skipped.defined()) restore_if(*start, skipped);
  const std::scoped_lock lock(live_windows().mutex);
  open_ = false;
  aside_.clear();
}

void Window::abandon() {
  const std::optional<BufferSnapshot> start = std::exchange(at_start_, std::nullopt);
  close({});
  if (start) start->restore();
}

Window::Call::Call(Window& window, std::vector<at::Tensor> held, Buffers buffers)
    : window_(window), outer_(std::exchange(window_in_call, &window)) {
  const std::scoped_lock lock(live_windows().mutex);
  window.thread_ = std::this_thread::get_id();
  if (!window.open_)
    window.aside_.clear();  // A rehearsal may have left some, which count for nothing.
  window.held_ = std::move(held);
  window.buffers_ = std::move(buffers);
  window.open_ = true;
  window.last_call_ = ++live_windows().calls;
  for (Window* other : live_windows().all) {
    if (window.is_neighbour(*other) && (other->open_ || window.rehearsing)) other->put_aside();
  }
  window.take_back({});
}

Window::Call::~Call() {
  if (own_) window_.large_copies_.end_call();
  const std::scoped_lock lock(live_windows().mutex);
  window_in_call = outer_;
  if (outer_ != nullptr && outer_ != &window_) {  // Its backward is still to come.
    if (window_.open_) window_.put_aside();
    outer_->take_back({});
    return;
  }
  // A weight that several open windows hold shows the gradient of one, and the others' stay aside.
  std::vector<at::Tensor> taken;
  if (window_.open_) taken = window_.held_;
  for (Window* other : live_windows().all) {
    if (!window_.is_neighbour(*other) || other->aside_.empty()) continue;
    other->take_back(taken);
    if (other->open_) taken.insert(taken.end(), other->held_.begin(), other->held_.end());
  }
}

void Window::Call::save_buffers() {
  own_.emplace(window_.buffers_, &window_.large_copies_);
  if (!window_.at_start_) window_.at_start_ = own_;
  const std::scoped_lock lock(live_windows().mutex);
  std::vector<const Window*> others;
  std::ranges::copy_if(live_windows().all, std::back_inserter(others), [&](const Window* other) {
    return window_.is_neighbour(*other) && !other->buffers_.small.empty();
  });
  std::ranges::sort(others, std::greater{}, &Window::last_call_);
  for (const Window* other : others | std::views::take(kNeighboursCopied))
    neighbours_.push_back({other, other->last_call_, BufferSnapshot(other->buffers_, nullptr)});
}

std::vector<const BufferSnapshot*> Window::Call::idle_neighbours() const {
  std::vector<const BufferSnapshot*> found;
  const std::scoped_lock lock(live_windows().mutex);
  for (const Neighbour& neighbour : neighbours_) {
    const bool lives = std::ranges::count(live_windows().all, neighbour.window) > 0;
    if (lives && neighbour.window->last_call_ == neighbour.last_call)
      found.push_back(&neighbour.before);
  }
  return found;
}

void Window::Call::undo() const {
  for (const BufferSnapshot* before : idle_neighbours()) before->restore();
  if (own_) own_->restore();
}

void Window::Call::undo_neighbours_if(const at::Tensor& flag) const {
  for (const BufferSnapshot* before : idle_neighbours()) window_.restore_if(*before, flag);
}

}  // namespace hearth::detail
