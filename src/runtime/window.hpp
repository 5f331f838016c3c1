// Keeps the accumulation windows of several steps apart, and undoes one that does not count.
#pragma once

#include <optional>
#include <thread>

#include "runtime/buffer_snapshot.hpp"

namespace hearth::detail {

/// One step's share of the gradients and buffers. Its neighbours are the windows that were last
/// used on the same thread, whose models its loss may pass through, as in a GAN.
class Window {
 public:
  /// `held` are the optimizer's tensors.
  Window(std::vector<at::Tensor> held, Buffers buffers);
  ~Window();
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  /// One call of the step. Meanwhile the gradients of its neighbours' open windows are put aside.
  class Call {
   public:
    Call(Window& window, std::vector<at::Tensor> held, Buffers buffers);
    ~Call();
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;

    /// Before the loss is computed.
    void save_buffers();
    /// For a call that threw: puts back the buffers as they were before it.
    void undo() const;
    /// Puts back the neighbours' buffers if the one number `flag` is 1.
    void undo_neighbours_if(const at::Tensor& flag) const;
    [[nodiscard]] bool has_neighbours() const { return !neighbours_.empty(); }

   private:
    struct Neighbour {
      const Window* window;
      int64_t last_call;  ///< If it has had another since, its buffers are its own affair.
      BufferSnapshot before;
    };

    [[nodiscard]] std::vector<const BufferSnapshot*> idle_neighbours() const;

    Window& window_;
    Window* outer_;  ///< The window whose call this one is nested in, or null.
    std::optional<BufferSnapshot> own_;
    std::vector<Neighbour> neighbours_;
  };

  /// Ends the window. Its buffers go back to its start if the one number `skipped` is defined
  /// and 1.
  void close(const at::Tensor& skipped);
  /// Ends the window, and puts back its buffers.
  void abandon();
  /// Frees the copies of large buffers.
  void release() { large_copies_ = {}; }

  /// While a graph is recorded, no flag may be read on the host, not even on the CPU.
  bool recording = false;
  /// In a rehearsal, each call leaves all its neighbours' gradients and buffers as they were.
  bool rehearsing = false;

  /// Changes whenever a window is destroyed, after which a recorded step may not read its buffers.
  static int64_t departures();

 private:
  void restore_if(const BufferSnapshot& snapshot, const at::Tensor& flag) const;
  [[nodiscard]] bool is_neighbour(const Window& other) const;
  void put_aside();
  /// Takes back the gradients that were put aside, but for those of `except`.
  void take_back(const std::vector<at::Tensor>& except);

  // Neighbours use these, under a lock. They never touch the model or the optimizer themselves.
  std::thread::id thread_ = std::this_thread::get_id();
  std::vector<at::Tensor> held_;
  Buffers buffers_;
  std::unordered_map<const void*, std::pair<at::Tensor, at::Tensor>> aside_;  // weight and gradient
  int64_t last_call_ = 0;  // in a count of all windows' calls
  bool open_ = false;

  LargeCopies large_copies_;
  std::optional<BufferSnapshot> at_start_;
};

}  // namespace hearth::detail
