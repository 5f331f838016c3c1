#include "models/lm/folder.hpp"

#include <hearth/device/log.hpp>

#include <map>

#include "io/sync_names.hpp"
#include "models/files.hpp"
#include "models/lm/adapter.hpp"
#include "models/lm/config.hpp"
#include "models/lm/source.hpp"

namespace hearth::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::array kTokenizerFiles{"tokenizer.json",
                                     "tokenizer_config.json",
                                     "special_tokens_map.json",
                                     "added_tokens.json",
                                     "vocab.json",
                                     "merges.txt",
                                     "tokenizer.model",
                                     "tekken.json",
                                     "chat_template.jinja",
                                     "chat_template.json"};
constexpr const char* kMoreTemplates = "additional_chat_templates";

/// Relative to `folder`.
std::vector<fs::path> tokenizer_files_in(const fs::path& folder) {
  std::vector<fs::path> names;
  for (const char* name : kTokenizerFiles) {
    if (is_there(folder / name)) names.emplace_back(name);
  }
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder / kMoreTemplates, error)) {
    if (entry.path().extension() == ".jinja")
      names.push_back(kMoreTemplates / entry.path().filename());
  }
  return names;
}

/// A project of the user's may have files of these names too.
void check_holds_no_other_work(const fs::path& folder) {
  const auto refuse = [&](const fs::path& name) {
    TORCH_CHECK(
        false, (folder / name).string(),
        ": saving would replace this file, which belongs to no model; choose another folder");
  };
  if (is_there(folder / kConfigFile)) {
    const Json config =
        Json::parse(read_file(folder / kConfigFile), nullptr, /*allow_exceptions=*/false);
    if (!config.contains("model_type")) refuse(kConfigFile);
  } else if (!is_there(folder / "tokenizer.json") && !is_there(folder / "tokenizer_config.json") &&
             !is_there(folder / kAdapterConfigFile)) {
    for (const fs::path& name : tokenizer_files_in(folder)) refuse(name);
  }
}

}  // namespace

bool is_there(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

bool is_same_folder(const fs::path& a, const fs::path& b) {
  std::error_code error;
  return fs::equivalent(a, b, error);
}

FolderUpdate::FolderUpdate(fs::path folder)
    : folder_(std::move(folder)), waiting_(folder_ / ".saving") {
  TORCH_CHECK(!folder_.empty(), "cannot save a model: the folder's name is empty");
  check_holds_no_other_work(folder_);
  std::error_code error;
  fs::create_directories(waiting_, error);
  TORCH_CHECK(!error, folder_.string(), ": cannot write: ", error.message());
  lock_.emplace(waiting_ / "lock");
}

FolderUpdate::~FolderUpdate() {
  std::error_code error;
  fs::remove_all(waiting_, error);
}

fs::path FolderUpdate::add(const fs::path& name) {
  std::error_code error;
  TORCH_CHECK(!fs::is_directory(folder_ / name, error), (folder_ / name).string(),
              ": cannot write: this is a folder");
  added_.push_back(name);
  return waiting_ / name;
}

void FolderUpdate::add_bytes(const fs::path& name, std::string_view bytes) {
  AtomicFile file(add(name));
  file.write(bytes);
  file.commit();
}

void FolderUpdate::add_json(const std::string& name, const Json& json) {
  add_bytes(name, json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n');
}

void FolderUpdate::add_companions(const models::CausalLM& model) {
  const ModelSource& source = ModelAccess::source(model);
  std::map<fs::path, fs::path> files;  // Each name, and the folder that it comes from.
  for (const fs::path& from : source.companions) {
    if (!is_there(from)) {
      log(LogLevel::Warning, from.string() + " is gone, so " + folder_.string() +
                                 " does not get its tokenizer or generation config");
    }
    // Files of two whole tokenizers must not mix.
    if (!files.contains(kTokenizerFiles.front())) {
      for (const fs::path& name : tokenizer_files_in(from)) files.emplace(name, from);
    }
  }
  if (!files.empty()) {  // With no tokenizer to bring, the one here stays.
    for (const fs::path& name : tokenizer_files_in(folder_)) drop(name);
  }
  for (const auto& [name, from] : files) add_bytes(name, read_file(from / name, kLargestTokenizer));

  drop(kGenerationFile);
  const auto from = std::ranges::find_if(
      source.companions, [](const fs::path& folder) { return is_there(folder / kGenerationFile); });
  const bool found = from != source.companions.end();
  if (source.has_own_eos_ids) {
    Json generation = found ? read_json_object(*from / kGenerationFile) : Json::object();
    generation["eos_token_id"] = model->config().eos_ids;
    add_json(kGenerationFile, generation);
  } else if (found) {
    add_bytes(kGenerationFile, read_file(*from / kGenerationFile));
  }
}

void FolderUpdate::commit() {
  std::error_code error;
  for (const fs::path& name : added_) {
    fs::create_directories((folder_ / name).parent_path(), error);
    if (!error) fs::rename(waiting_ / name, folder_ / name, error);
    TORCH_CHECK(!error, (folder_ / name).string(), ": cannot write: ", error.message());
    dropped_.erase(name);
  }
  sync_names(folder_);
  for (const fs::path& name : dropped_) {
    fs::remove(folder_ / name, error);
    TORCH_CHECK(!error, (folder_ / name).string(),
                ": cannot remove this file of the old model: ", error.message());
  }
}

}  // namespace hearth::detail
