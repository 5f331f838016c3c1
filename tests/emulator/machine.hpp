// Runs GPU kernels on the host, with a fiber for each thread of a block.
//
// A thread runs until it meets a barrier or a lane exchange, and the scheduler always resumes the
// first thread that can run. So one wave gets as far ahead of the others as it legally can, which
// exposes missing barriers; the reverse order exposes the rest. Lane exchanges also order memory
// here, which hardware does not promise, so kernels must not rely on that.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace hearth::emulator {

struct Options {
  bool reverse = false;        ///< The order of threads and of blocks.
  bool capturing = false;      ///< Whether the stream claims to be under graph capture.
  bool fail_launches = false;  ///< Like a card that the binary has no code for.
};

Options& options();

/// Launches that have completed in this process.
int64_t launch_count();

/// Runs blocks `first` to `first + count - 1`. Shared memory starts as NaN, between guard bytes.
/// Throws std::runtime_error for a deadlock, a damaged guard or an invalid launch.
void run_blocks(const std::function<void(int64_t block, void* shared)>& body, int64_t first,
                int count, int threads, int shared_bytes);

// The rest is for the code inside a kernel.

int thread_index();

/// Whether `bytes` bytes at `address` lie in the block's shared memory.
bool is_shared(const void* address, size_t bytes);

/// Stops the launch with an error.
[[noreturn]] void fail(const char* message);

/// Waits until the `width` threads of this thread's aligned group have all called this with the
/// same `combine`. That runs once, on all their `data`, before any of them goes on.
void rendezvous(int width, void* data, void (*combine)(void* const* data, int width));

void barrier();

}  // namespace hearth::emulator
