// Chooses an op's path, and reports it.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/backends.hpp"
#include "ops/first_use.hpp"

namespace hearth::detail {

/// The name by which users force and see an op's path. Define it at namespace scope, which makes it
/// known to `PathGuard`.
class OpName {
 public:
  /// A step that is `part_of` an op follows that op's forced path, unless it has one of its own.
  explicit OpName(const char* text, const OpName* part_of = nullptr);
  [[nodiscard]] const char* text() const { return text_; }
  /// Its place in `ForcedPaths::for_one`.
  [[nodiscard]] size_t index() const { return index_; }
  [[nodiscard]] const OpName* part_of() const { return part_of_; }

 private:
  const char* text_;
  size_t index_;
  const OpName* part_of_;
};

/// The path that this thread forces on `op`, by name or on every op.
Path forced_path(const OpName& op);
bool is_forced_by_name(const OpName& op);

/// Picks the path for a call whose first tensor is `like`, and reports it. `obstacle`, unless
/// empty, says why no kernel takes these arguments. `trial` is called only for a GPU. Throws if a
/// forced path cannot run.
Path choose_path(const OpName& op, const at::Tensor& like, const Families& families,
                 std::string obstacle, c10::function_ref<Trial()> trial);

/// Whether a call goes to LibTorch's op `peer`: if that can take it, and is faster or was forced.
/// If so, that is reported. Otherwise the op goes on to `choose_path`.
bool hand_over(const OpName& op, const char* peer, bool can_take, bool faster);

/// Gives a report to this thread's recorders, but not to `last_path`. This is for the steps inside
/// a layer, whose last path is that of its fused op.
void record_path(const PathReport& report);

}  // namespace hearth::detail
