// A file is the header's length as a little-endian u64, the header in JSON, and the tensors' bytes,
// which leave no gaps.
#include <c10/util/safe_numerics.h>
#include <hearth/detail/atomic_file.hpp>

#include <bit>

#include "io/git_lfs.hpp"
#include "io/json.hpp"
#include "train/safetensors_file.hpp"

namespace hearth {
namespace {

using detail::in_quotes;
using detail::Json;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kLargestHeader = uint64_t{16} << 20;
constexpr size_t kMostDimensions = 64;
constexpr const char* kMetadata = "__metadata__";

/// The file counts 4-bit numbers along the last dimension, and LibTorch counts pairs of them.
constexpr at::ScalarType kFloat4Pair = at::ScalarType::Float4_e2m1fn_x2;

using NamedType = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<NamedType, 20> kTypes{{
    {"BOOL", at::kBool},
    {"U8", at::kByte},
    {"I8", at::kChar},
    {"U16", at::kUInt16},
    {"I16", at::kShort},
    {"U32", at::kUInt32},
    {"I32", at::kInt},
    {"U64", at::kUInt64},
    {"I64", at::kLong},
    {"F4", kFloat4Pair},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F32", at::kFloat},
    {"F64", at::kDouble},
    {"C64", at::kComplexFloat},
}};

struct Entry {
  std::string name;
  at::ScalarType dtype;
  std::vector<int64_t> shape;
  int64_t begin;
  int64_t end;
};

std::vector<int64_t> counts(const Json& fields, const char* key, const std::string& where) {
  const auto list = fields.find(key);
  const auto is_count = [](const Json& item) {
    return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX;
  };
  TORCH_CHECK(list != fields.end() && list->is_array() && list->size() <= kMostDimensions &&
                  std::ranges::all_of(*list, is_count),
              where, " has no valid ", key);
  return list->get<std::vector<int64_t>>();
}

Entry read_entry(const std::string& name, const Json& fields, const std::string& file) {
  const std::string where = file + ": tensor " + in_quotes(name);
  TORCH_CHECK(fields.contains("dtype") && fields["dtype"].is_string(), where, " has no dtype");
  const auto dtype = fields["dtype"].get<std::string>();
  const auto* type = std::ranges::find(kTypes, dtype, &NamedType::first);
  TORCH_CHECK(type != kTypes.end(), where, " has the unsupported dtype ", in_quotes(dtype));
  std::vector<int64_t> shape = counts(fields, "shape", where);
  if (type->second == kFloat4Pair) {
    TORCH_CHECK(!shape.empty() && shape.back() % 2 == 0, where,
                " is F4, whose last dimension must be even for LibTorch");
    shape.back() /= 2;
  }
  const std::vector<int64_t> offsets = counts(fields, "data_offsets", where);
  TORCH_CHECK(offsets.size() == 2 && offsets[0] <= offsets[1], where, " has no valid data_offsets");

  auto bytes = static_cast<int64_t>(c10::elementSize(type->second));
  for (const int64_t size : shape) {  // The strides of an empty tensor must not overflow either.
    TORCH_CHECK(!c10::mul_overflows(bytes, std::max<int64_t>(size, 1), &bytes), where,
                " has a shape that is too large");
  }
  if (std::ranges::count(shape, 0) > 0) bytes = 0;
  TORCH_CHECK(bytes == offsets[1] - offsets[0], where, " of shape ", at::IntArrayRef(shape),
              " needs ", bytes, " bytes, but its offsets span ", offsets[1] - offsets[0]);
  return {name, type->second, shape, offsets[0], offsets[1]};
}

/// Puts the entries in the order of the file.
void check_layout(std::vector<Entry>& entries, int64_t data_bytes, const std::string& file) {
  std::ranges::sort(entries, {}, [](const Entry& e) { return std::pair(e.begin, e.end); });
  int64_t position = 0;
  for (const Entry& entry : entries) {
    TORCH_CHECK(entry.begin == position, file, ": tensor ", in_quotes(entry.name),
                entry.begin < position ? " overlaps another" : " comes after a gap");
    TORCH_CHECK(entry.end <= data_bytes, file, ": the file is cut short within tensor ",
                in_quotes(entry.name));
    position = entry.end;
  }
  TORCH_CHECK(position == data_bytes, file, ": ", data_bytes - position,
              " bytes follow the last tensor");
}

}  // namespace

std::string detail::in_quotes(const std::string& text) {
  return Json(text.substr(0, 200)).dump(-1, ' ', false, Json::error_handler_t::replace);
}

detail::StoredFile detail::open_safetensors(const std::shared_ptr<const ByteSource>& source) {
  const std::string& file = source->name;
  uint64_t length = 0;
  source->read(0, &length, sizeof(length));
  TORCH_CHECK((length & 0xffffffff) != 0x04034b50, file,
              ": this is a zip archive, as torch.save writes; expected safetensors");
  refuse_git_lfs_pointer({reinterpret_cast<const char*>(&length), sizeof(length)}, file);
  TORCH_CHECK(length <= kLargestHeader, file, ": not safetensors, or its header of ", length,
              " bytes is beyond the limit of 16 MiB");
  const uint64_t data_start = sizeof(length) + length;
  TORCH_CHECK(data_start <= source->size, file, ": the file is cut short within its header");
  std::string text(length, ' ');
  source->read(sizeof(length), text.data(), length);

  StoredFile content;
  std::vector<Entry> entries;
  const Json header = parse_json_object(text, file + ": the header");
  for (const auto& [name, fields] : header.items()) {
    if (name != kMetadata) {
      entries.push_back(read_entry(name, fields, file));
    } else if (!fields.is_null()) {
      TORCH_CHECK(fields.is_object() && std::ranges::all_of(fields, &Json::is_string), file,
                  ": the metadata is not a map of strings");
      fields.get_to(content.metadata);
    }
  }
  check_layout(entries, static_cast<int64_t>(source->size - data_start), file);
  for (const Entry& entry : entries) {
    content.tensors.try_emplace(entry.name, source, data_start + entry.begin, entry.dtype,
                                entry.shape, file + ": tensor " + in_quotes(entry.name));
  }
  return content;
}

detail::FileOrder detail::in_file_order(const TensorMap& tensors, const std::string& file) {
  for (const auto& [name, tensor] : tensors) {
    TORCH_CHECK(name != kMetadata, file, ": the name ", kMetadata, " is reserved");
    TORCH_CHECK(tensor.defined() && tensor.layout() == at::kStrided, file, ": tensor ",
                in_quotes(name), " is undefined or sparse");
    TORCH_CHECK(std::ranges::count(kTypes, tensor.scalar_type(), &NamedType::second) > 0 &&
                    (tensor.scalar_type() != kFloat4Pair || tensor.dim() > 0),
                file, ": safetensors cannot hold tensor ", in_quotes(name), " of type ",
                tensor.scalar_type());
  }
  FileOrder order(tensors.begin(), tensors.end());
  // The widest come first, so that a reader that maps the file finds every tensor aligned.
  std::ranges::stable_sort(order, {}, [](const auto& e) { return -e.second.element_size(); });
  return order;
}

std::string detail::header_of(const FileOrder& order, const Metadata& metadata,
                              const std::string& file, size_t at_least) {
  Json header = Json::object();
  if (!metadata.empty()) header[kMetadata] = metadata;
  size_t position = 0;
  for (const auto& [name, tensor] : order) {
    std::vector<int64_t> shape = tensor.sizes().vec();
    if (tensor.scalar_type() == kFloat4Pair) shape.back() *= 2;
    header[name] = {
        {"dtype", std::ranges::find(kTypes, tensor.scalar_type(), &NamedType::second)->first},
        {"shape", shape},
        {"data_offsets", {position, position + tensor.nbytes()}}};
    position += tensor.nbytes();
  }
  std::string text(sizeof(uint64_t), ' ');
  try {
    text += header.dump();
  } catch (const Json::type_error&) {
    TORCH_CHECK(false, file, ": names and metadata must be UTF-8");
  }
  text.resize(std::max(at_least, (text.size() + 7) / 8 * 8), ' ');
  const uint64_t length = text.size() - sizeof(length);
  TORCH_CHECK(length <= kLargestHeader, file, ": the header would be beyond the limit of 16 MiB");
  std::memcpy(text.data(), &length, sizeof(length));
  return text;
}

Safetensors read_safetensors(const std::filesystem::path& path) {
  detail::StoredFile stored = detail::open_model(path, detail::Formats::OnlySafetensors);
  return {detail::read_all(stored.tensors), std::move(stored.metadata)};
}

void write_safetensors(const std::filesystem::path& path, const Safetensors& content) {
  const detail::FileOrder order = detail::in_file_order(content.tensors, path.string());
  const std::string header = detail::header_of(order, content.metadata, path.string());
  detail::AtomicFile out(path);
  out.write(header);
  for (const auto& entry : order)
    detail::stream_bytes(entry.second, [&](std::string_view bytes) { out.write(bytes); });
  out.commit();
}

}  // namespace hearth
