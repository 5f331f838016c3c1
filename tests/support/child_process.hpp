#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>

namespace hearth::testing {

/// Runs `work` in a forked child. Returns what it returned, or minus the signal that ended it,
/// which is SIGALRM if it hung.
inline int in_child(const std::function<int()>& work) {
  constexpr unsigned kPatienceSeconds = 60;
  constexpr int kThrew = 99;
  const pid_t child = fork();
  if (child == 0) {
    alarm(kPatienceSeconds);
    try {
      _exit(work());
    } catch (...) {
      _exit(kThrew);
    }
  }
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) != child) return kThrew;
  return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace hearth::testing
