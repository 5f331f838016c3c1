#include "ops/dispatch.hpp"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <utility>

#include "ops/support.hpp"

namespace hearth {
namespace {

thread_local PathReport last_report;
thread_local detail::PathRecording* recordings = nullptr;

/// Written only while the library loads.
std::vector<std::string_view>& op_names() {
  static std::vector<std::string_view> names;
  return names;
}

void report_path(PathReport report) {
  detail::record_path(report);
  last_report = std::move(report);
}

}  // namespace

std::string_view to_string(Path path) {
  switch (path) {
    case Path::CpuKernel: return "cpu";
    case Path::GpuKernel: return "gpu";
    case Path::Composite: return "composite";
    case Path::LibTorch: return "libtorch";
    default: return "auto";
  }
}

PathReport last_path() { return last_report; }

PathRecorder::PathRecorder() { recording_.next = std::exchange(recordings, &recording_); }

PathRecorder::~PathRecorder() {
  detail::PathRecording** link = &recordings;
  while (*link != nullptr && *link != &recording_) link = &(*link)->next;
  if (*link != nullptr) *link = recording_.next;
}

namespace detail {

OpName::OpName(const char* text, const OpName* part_of)
    : text_(text), index_(op_names().size()), part_of_(part_of) {
  TORCH_INTERNAL_ASSERT(index_ < ForcedPaths::kMaxOps);
  op_names().emplace_back(text);
}

ForcedPaths& forced_paths() {
  thread_local ForcedPaths paths;
  return paths;
}

Path exchange_forced_path(Path path) { return std::exchange(forced_paths().for_all, path); }

std::optional<Path> exchange_forced_path(const std::string& op, std::optional<Path> path) {
  const auto name = std::ranges::find(op_names(), op);
  TORCH_CHECK(name != op_names().end(), "cannot force a path for \"", op,
              "\"; the ops that have paths are ", c10::Join(", ", op_names()));
  return std::exchange(forced_paths().for_one.at(name - op_names().begin()), path);
}

Path forced_path(const OpName& op) {
  const ForcedPaths& paths = forced_paths();
  if (const std::optional<Path> own = paths.for_one.at(op.index())) return *own;
  return op.part_of() != nullptr ? forced_path(*op.part_of()) : paths.for_all;
}

bool is_forced_by_name(const OpName& op) {
  return forced_paths().for_one.at(op.index()).has_value();
}

void record_path(const PathReport& report) {
  for (PathRecording* each = recordings; each != nullptr; each = each->next)
    each->reports.push_back(report);
}

Path choose_path(const OpName& op, const at::Tensor& like, const Families& families,
                 std::string obstacle, c10::function_ref<Trial()> trial) {
  const Path forced = forced_path(op);
  const c10::Device device = like.device();
  const Path path = forced == Path::Auto ? backend_of(device).kernel_path() : forced;
  if (forced == Path::Composite) {
    obstacle = "forced";
  } else if (forced == Path::LibTorch) {
    obstacle = "Hearth hands this op to none of LibTorch's";
  } else if (std::string missing = missing_kernels(path, device, families); !missing.empty()) {
    obstacle = std::move(missing);
  } else if (path == Path::GpuKernel && like.scalar_type() == c10::kDouble) {
    obstacle = "the gpu kernel does not take float64";
  } else if (path == Path::GpuKernel && obstacle.empty() && holds_data(like)) {
    obstacle = first_use_obstacle(op.text(), like, trial(), forced == path);
  }
  if (obstacle.empty()) {
    report_path({op.text(), path, kernels_name(path, device)});
    return path;
  }
  TORCH_CHECK(forced == Path::Auto || forced == Path::Composite, op.text(), ": the ",
              to_string(forced), " path was forced, but ", obstacle);
  report_path({op.text(), Path::Composite, std::move(obstacle)});
  return Path::Composite;
}

bool hand_over(const OpName& op, const char* peer, bool can_take, bool faster) {
  const Path forced = forced_path(op);
  const bool wanted = forced == Path::LibTorch || (forced == Path::Auto && faster);
  if (!wanted) return false;
  TORCH_CHECK(can_take || forced != Path::LibTorch, op.text(),
              ": the libtorch path was forced, but ", peer, " has no fused kernel for this call");
  if (can_take) report_path({op.text(), Path::LibTorch, peer});
  return can_take;
}

}  // namespace detail
}  // namespace hearth
