#include "train/metric_files.hpp"

#include <hearth/detail/atomic_file.hpp>
#include <hearth/device/log.hpp>

#include <algorithm>
#include <charconv>
#include <fstream>

#include "io/tensorboard_events.hpp"

namespace hearth::detail {
namespace {

namespace fs = std::filesystem;

/// TensorBoard reads a folder's files in the order of their names, which hold the time. So the new
/// one's is later than all others', even within a second or after the clock was set back.
fs::path next_event_file(const fs::path& folder) {
  const std::string prefix = "events.out.tfevents.";
  auto time = static_cast<uint64_t>(seconds_since_1970());
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(prefix)) continue;
    uint64_t other = 0;
    std::from_chars(name.data() + prefix.size(), name.data() + name.size(), other);
    time = std::max(time, other + 1);
  }
  return folder / (prefix + std::to_string(time) + ".hearth");
}

}  // namespace

void MetricFiles::End::extend(const MetricValue& metric) {
  if (metric.step > step) *this = {metric.step, {}};
  if (metric.step == step) tags.insert(metric.tag);
}

bool MetricFiles::End::is_before(const MetricValue& metric) const {
  return metric.step > step || (metric.step == step && !tags.contains(metric.tag));
}

MetricFiles::MetricFiles(const fs::path& folder, bool tensorboard)
    : lines_path_(folder / "metrics.jsonl"),
      discarded_path_(folder / "metrics.discarded.jsonl"),
      lock_(folder / ".metrics"),  // The run may hold a lock on the folder itself.
      lines_(lines_path_) {
  int64_t damaged = 0;
  read([&](const std::string& /*line*/, const std::optional<MetricValue>& metric) {
    if (metric) {
      end_.extend(*metric);
    } else {
      ++damaged;
    }
  });
  if (damaged > 0) {
    rewrite([](const MetricValue& /*metric*/) { return true; });
    log(LogLevel::Warning,
        c10::str(lines_path_.string(), ": moved ", damaged, " unfinished or damaged line(s) to ",
                 discarded_path_.string()));
  }
  if (!tensorboard) return;
  events_.emplace(next_event_file(folder));
  events_->add(file_version_event(seconds_since_1970()));
  restart_events_at(end_.step + 1);
  events_->flush();
}

void MetricFiles::add(const std::vector<MetricValue>& values) {
  if (std::ranges::all_of(values, [&](const auto& metric) { return end_.is_before(metric); })) {
    add_events(values);
  } else {
    replace(values);
  }
  for (const MetricValue& metric : values) {
    lines_.add(metric_line(metric));
    end_.extend(metric);
  }
}

/// Takes the old values out of the lines, and gives the event file the new ones.
void MetricFiles::replace(const std::vector<MetricValue>& values) {
  std::set<std::pair<int64_t, std::string>> replaced;
  for (const MetricValue& metric : values) replaced.emplace(metric.step, metric.tag);
  const int64_t first_step = values.front().step;
  std::vector<MetricValue> from_first_step = values;
  rewrite([&](const MetricValue& metric) {
    if (replaced.contains({metric.step, metric.tag})) return false;
    if (metric.step >= first_step) from_first_step.push_back(metric);
    return true;
  });
  std::ranges::stable_sort(from_first_step, {}, &MetricValue::step);
  restart_events_at(first_step);
  add_events(from_first_step);
}

void MetricFiles::discard_after(int64_t step) {
  if (const int64_t last_step = end_.step; last_step > step) {
    rewrite([&](const MetricValue& metric) { return metric.step <= step; });
    log(LogLevel::Info, c10::str(lines_path_.string(), ": training goes on after step ", step,
                                 ", so the values from there to step ", last_step, " moved to ",
                                 discarded_path_.string()));
  }
  restart_events_at(step + 1);
}

void MetricFiles::flush(bool sync) {
  sync ? lines_.sync() : lines_.flush();
  if (events_) sync ? events_->sync() : events_->flush();
}

void MetricFiles::read(
    const std::function<void(const std::string&, const std::optional<MetricValue>&)>& visit) {
  lines_.flush();
  const std::string name = lines_path_.string();
  TORCH_CHECK(fs::is_regular_file(lines_path_), name, ": cannot read: this is not a regular file");
  std::ifstream file(lines_path_, std::ios::binary);
  for (std::string line; std::getline(file, line);) {
    const std::optional<MetricValue> metric = parse_metric_line(line, name);
    const bool has_line_break = !file.eof();
    visit(line + '\n', has_line_break ? metric : std::nullopt);
  }
  TORCH_CHECK(file.eof(), name, ": cannot read: ", std::generic_category().message(errno));
}

void MetricFiles::rewrite(const Filter& keep) {
  AtomicFile kept(lines_path_);
  std::optional<AppendFile> discarded;
  End end;
  read([&](const std::string& line, const std::optional<MetricValue>& metric) {
    if (metric && keep(*metric)) {
      kept.write(line);
      end.extend(*metric);
    } else {
      if (!discarded) discarded.emplace(discarded_path_);
      discarded->add(line);
    }
  });
  if (discarded) discarded->sync();
  kept.commit();
  lines_.close();
  end_ = std::move(end);
}

void MetricFiles::add_events(const std::vector<MetricValue>& values) {
  if (!events_) return;
  for (const auto& [step, tag, value, time] : values)
    events_->add(scalar_event(time, step, tag, static_cast<float>(value)));
}

void MetricFiles::restart_events_at(int64_t step) {
  if (events_) events_->add(session_start_event(seconds_since_1970(), step));
}

}  // namespace hearth::detail
