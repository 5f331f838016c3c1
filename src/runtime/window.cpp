#include "runtime/window.hpp"

#include <mutex>
#include <unordered_set>

namespace hearth::detail {
namespace {

struct LiveWindows {
  std::mutex mutex;
  std::vector<Window*> all;
  int64_t departures = 0;
};

/// Never freed, since a step may be a static object too.
LiveWindows& live_windows() {
  static auto* const live = new LiveWindows;
  return *live;
}

}  // namespace

Window::Window(std::vector<at::Tensor> held, Buffers buffers)
    : held_(std::move(held)), buffers_(std::move(buffers)) {
  const std::scoped_lock lock(live_windows().mutex);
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
    : window_(window) {
  const std::scoped_lock lock(live_windows().mutex);
  window.thread_ = std::this_thread::get_id();
  window.held_ = std::move(held);
  window.buffers_ = std::move(buffers);
  window.open_ = true;
  ++window.calls_;
  for (Window* other : live_windows().all) {
    if (window.is_neighbour(*other) && other->open_) other->put_aside();
  }
  window.take_back({});
}

Window::Call::~Call() {
  if (own_) window_.large_copies_.end_call();
  const std::scoped_lock lock(live_windows().mutex);
  // A weight that several open windows hold shows the gradient of one, and the others' stay aside.
  std::vector<at::Tensor> taken;
  if (window_.open_) taken = window_.held_;
  for (Window* other : live_windows().all) {
    if (!window_.is_neighbour(*other) || !other->open_) continue;
    other->take_back(taken);
    taken.insert(taken.end(), other->held_.begin(), other->held_.end());
  }
}

void Window::Call::save_buffers() {
  own_.emplace(window_.buffers_, &window_.large_copies_);
  if (!window_.at_start_) window_.at_start_ = own_;
  const std::scoped_lock lock(live_windows().mutex);
  for (const Window* other : live_windows().all) {
    if (window_.is_neighbour(*other) && !other->buffers_.small.empty())
      neighbours_.push_back({other, other->calls_, BufferSnapshot(other->buffers_, nullptr)});
  }
}

std::vector<const BufferSnapshot*> Window::Call::touched() const {
  std::vector<const BufferSnapshot*> found;
  const std::scoped_lock lock(live_windows().mutex);
  for (const Neighbour& neighbour : neighbours_) {
    const bool lives = std::ranges::count(live_windows().all, neighbour.window) > 0;
    if (lives && neighbour.window->calls_ == neighbour.calls && neighbour.before.saw_writes())
      found.push_back(&neighbour.before);
  }
  return found;
}

bool Window::Call::touched_neighbours() const { return !touched().empty(); }

void Window::Call::undo() const {
  for (const BufferSnapshot* before : touched()) before->restore();
  if (own_) own_->restore();
}

void Window::Call::undo_neighbours_if(const at::Tensor& flag) const {
  for (const BufferSnapshot* before : touched()) window_.restore_if(*before, flag);
}

}  // namespace hearth::detail
