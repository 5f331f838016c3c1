// A sharded model is a JSON index, whose "weight_map" gives the file of each tensor.
#include "io/json.hpp"
#include "train/safetensors_file.hpp"
#include "train/torch_save_file.hpp"

namespace hearth::detail {
namespace {

constexpr uint64_t kLargestIndex = uint64_t{64} << 20;
constexpr std::array kUsualNames{"model.safetensors", "model.safetensors.index.json",
                                 "pytorch_model.bin", "pytorch_model.bin.index.json"};

/// A safetensors file has the high bytes of a small length at its start, and JSON has no zeros.
bool is_index(const std::filesystem::path& path, const ByteSource& source) {
  if (path.extension() != ".json") return false;
  uint64_t length = UINT64_MAX;
  if (source.size >= sizeof(length)) source.read(0, &length, sizeof(length));
  return length > source.size;
}

StoredFile open_one_file(const std::shared_ptr<const ByteSource>& source, Formats formats) {
  if (formats == Formats::Any && is_torch_save(*source)) return {open_torch_save(source), {}};
  return open_safetensors(source);
}

StoredFile open_shard(const std::filesystem::path& index, const std::string& name,
                      Formats formats) {
  const std::filesystem::path relative = name;
  TORCH_CHECK(relative.is_relative() && std::ranges::count(relative, "..") == 0 &&
                  name.find('\0') == std::string::npos,
              index.string(), ": the shard ", in_quotes(name), " is outside the index's folder");
  try {
    return open_one_file(ByteSource::of_file(index.parent_path() / relative), formats);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, index.string(),
                ": a shard cannot be read: ", error.what_without_backtrace());
  }
}

StoredFile open_shards(const std::filesystem::path& path, const ByteSource& source,
                       Formats formats) {
  const std::string& file = source.name;
  TORCH_CHECK(source.size <= kLargestIndex, file, ": the index is beyond the limit of 64 MiB");
  std::string text(source.size, ' ');
  source.read(0, text.data(), text.size());
  const Json index = parse_json_object(text, file + ": the index");
  const auto places = index.find("weight_map");
  TORCH_CHECK(places != index.end() && places->is_object(), file,
              ": this is not the index of a sharded model, since it has no \"weight_map\"");
  StoredFile model;
  std::map<std::string, StoredFile> shards;
  for (const auto& [name, place] : places->items()) {
    TORCH_CHECK(place.is_string(), file, ": tensor ", in_quotes(name), " has no file name");
    const auto shard_name = place.get<std::string>();
    auto [shard, is_new] = shards.try_emplace(shard_name);
    if (is_new) {
      shard->second = open_shard(path, shard_name, formats);
      model.metadata.merge(shard->second.metadata);
    }
    const auto tensor = shard->second.tensors.find(name);
    TORCH_CHECK(tensor != shard->second.tensors.end(), file, ": tensor ", in_quotes(name),
                " is not in its shard ", in_quotes(shard_name));
    model.tensors.insert(*tensor);
  }
  return model;
}

}  // namespace

StoredFile open_model(const std::filesystem::path& path, Formats formats) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) {
    for (const char* name : kUsualNames) {
      if (std::filesystem::is_regular_file(path / name, error))
        return open_model(path / name, formats);
    }
    TORCH_CHECK(false, path.string(), ": this is a folder, and holds none of ",
                c10::Join(", ", kUsualNames));
  }
  const auto source = ByteSource::of_file(path);
  return is_index(path, *source) ? open_shards(path, *source, formats)
                                 : open_one_file(source, formats);
}

}  // namespace hearth::detail
