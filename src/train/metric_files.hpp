// A folder's metrics.jsonl and event files, which hold one value for each tag and step.
#pragma once

#include <hearth/train/folder_lock.hpp>

#include <functional>
#include <set>

#include "io/append_file.hpp"
#include "train/metric_lines.hpp"

namespace hearth::detail {

/// The JSON Lines are the record, and are rewritten when a value has to go. Event files only grow:
/// they tell their reader to forget all from that step on, and then repeat what is to stay.
class MetricFiles {
 public:
  /// Sets damaged lines aside, such as the last one of a killed run.
  MetricFiles(const std::filesystem::path& folder, bool tensorboard);

  // Each of these two takes effect wholly, or throws and takes none.

  /// `values` are in the order of their steps. Each replaces any of its tag and step.
  void add(const std::vector<MetricValue>& values);
  void discard_after(int64_t step);

  /// With `sync`, it waits until the disk has everything.
  void flush(bool sync);

 private:
  using Filter = std::function<bool(const MetricValue&)>;

  /// Takes the folder, at first and whenever someone else has changed or removed its files.
  void take_over_if_changed();
  /// Finds the end of the lines, and leaves them fit to append to.
  void check_lines();
  /// Calls `visit` with each line's text, and its value unless it is damaged. Returns false if it
  /// passed over a blank line, or the last one has no line break.
  bool read(
      const std::function<void(const std::string&, const std::optional<MetricValue>&)>& visit);
  /// Moves damaged lines, and those that `keep` refuses, to the file of discarded lines.
  void rewrite(const Filter& keep);
  void replace(const std::vector<MetricValue>& values);
  void add_events(const std::vector<MetricValue>& values);
  void restart_events_at(int64_t step);

  /// The highest step in the file, and its tags. They tell what can be appended without a look.
  struct End {
    void extend(const MetricValue& metric);
    [[nodiscard]] bool is_before(const MetricValue& metric) const;

    int64_t step = -1;
    std::set<std::string> tags;
  };

  std::filesystem::path folder_;
  std::filesystem::path discarded_path_;
  bool tensorboard_;
  std::optional<FolderLock> lock_;
  AppendFile lines_;
  std::optional<uintmax_t> lines_size_;  // as this last left the file
  std::optional<AppendFile> events_;
  End end_;
};

}  // namespace hearth::detail
