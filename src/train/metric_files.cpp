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
    : folder_(folder),
      discarded_path_(folder / "metrics.discarded.jsonl"),
      tensorboard_(tensorboard),
      lines_(folder / "metrics.jsonl") {
  take_over_if_changed();
}

void MetricFiles::take_over_if_changed() {
  std::error_code missing;
  if (fs::file_size(lines_.path(), missing) != lines_size_) {
    lines_size_.reset();
    lock_.emplace(folder_ / ".metrics");  // The run may hold a lock on the folder itself.
    check_lines();
    lines_size_ = fs::file_size(lines_.path());
  }
  if (!tensorboard_ || (events_ && fs::exists(events_->path()))) return;
  events_.emplace(next_event_file(folder_));
  events_->add(file_version_event(seconds_since_1970()));
  restart_events_at(end_.step + 1);
  events_->flush();
}

void MetricFiles::check_lines() {
  end_ = {};
  int64_t readable = 0;
  int64_t damaged = 0;
  bool carriage_returns = false;
  const bool tidy = read([&](const std::string& line, const std::optional<MetricValue>& metric) {
    ++(metric ? readable : damaged);
    if (metric) end_.extend(*metric);
    carriage_returns = carriage_returns || line.find('\r') != std::string::npos;
  });
  // A run that was killed in its first write leaves a part of one line, and nothing else.
  const bool may_be_torn = damaged <= 1 && !carriage_returns && !tidy;
  TORCH_CHECK(readable > 0 || damaged == 0 || may_be_torn, lines_.path().string(),
              ": none of its lines can be read; expected UTF-8 text with one of Hearth's JSON "
              "objects a line. Move the file away, or choose another folder");
  if (damaged > 0 || !tidy) rewrite([](const MetricValue& /*metric*/) { return true; });
  if (damaged == 0) return;
  log(LogLevel::Warning, c10::str(lines_.path().string(), ": moved ", damaged,
                                  " unfinished or damaged line(s) to ", discarded_path_.string()));
}

void MetricFiles::add(const std::vector<MetricValue>& values) {
  take_over_if_changed();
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
  take_over_if_changed();
  if (const int64_t last_step = end_.step; last_step > step) {
    rewrite([&](const MetricValue& metric) { return metric.step <= step; });
    log(LogLevel::Info, c10::str(lines_.path().string(), ": training goes on after step ", step,
                                 ", so the values from there to step ", last_step, " moved to ",
                                 discarded_path_.string()));
  }
  restart_events_at(step + 1);
}

void MetricFiles::flush(bool sync) {
  lines_.flush(sync);
  lines_size_ = fs::file_size(lines_.path());
  if (events_) events_->flush(sync);
}

bool MetricFiles::read(
    const std::function<void(const std::string&, const std::optional<MetricValue>&)>& visit) {
  lines_.flush();
  const std::string name = lines_.path().string();
  TORCH_CHECK(fs::is_regular_file(lines_.path()), name,
              ": cannot read: this is not a regular file");
  std::ifstream file(lines_.path(), std::ios::binary);
  bool tidy = true;
  for (std::string line; std::getline(file, line);) {
    const bool blank = line.find_first_not_of(" \t\r") == std::string::npos;
    tidy = tidy && !blank && !file.eof();
    if (!blank) visit(line + '\n', parse_metric_line(line, name));
  }
  TORCH_CHECK(file.eof(), name, ": cannot read: ", std::generic_category().message(errno));
  return tidy;
}

void MetricFiles::rewrite(const Filter& keep) {
  AtomicFile kept(lines_.path());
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
  if (discarded) discarded->flush(/*sync=*/true);
  kept.commit();
  end_ = std::move(end);
  lines_size_ = fs::file_size(lines_.path());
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
