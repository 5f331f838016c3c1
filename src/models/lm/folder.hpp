// Replaces the files of a model's folder together.
#pragma once

#include <hearth/detail/atomic_file.hpp>
#include <hearth/models/causal_lm.hpp>

#include <optional>
#include <set>

#include "io/json.hpp"

namespace hearth::detail {

/// Both give false where the file system gives an error.
bool is_there(const std::filesystem::path& path);
bool is_same_folder(const std::filesystem::path& a, const std::filesystem::path& b);

/// New files wait in a hidden folder within the folder. Nothing else changes before `commit`.
///
/// A link is replaced and not written through, since in Hugging Face's cache several snapshots
/// link to one file.
class FolderUpdate {
 public:
  /// Makes missing folders. Throws if the folder cannot be written, is being saved to, or has
  /// files with a model's names that belong to no model.
  explicit FolderUpdate(std::filesystem::path folder);
  ~FolderUpdate();
  FolderUpdate(const FolderUpdate&) = delete;
  FolderUpdate& operator=(const FolderUpdate&) = delete;

  /// Where to write the folder's file of this name.
  std::filesystem::path add(const std::filesystem::path& name);
  void add_json(const std::string& name, const Json& json);

  /// Marks a file that must not outlast the update, unless it is also added.
  void drop(const std::filesystem::path& name) { dropped_.insert(name); }

  /// Adds the model's tokenizer, chat templates and generation config, and drops those of the model
  /// that was here.
  void add_companions(const models::CausalLM& model);

  /// Moves the files in, in the order of their adding, and then removes the dropped ones.
  void commit();

 private:
  void add_bytes(const std::filesystem::path& name, std::string_view bytes);

  std::filesystem::path folder_;
  std::filesystem::path waiting_;
  std::optional<AtomicFile> lock_;
  std::vector<std::filesystem::path> added_;
  std::set<std::filesystem::path> dropped_;
};

}  // namespace hearth::detail
