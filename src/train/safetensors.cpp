// A file is the header's length as a little-endian u64, the header in JSON, and the tensors' bytes,
// which leave no gaps.
#include <c10/util/safe_numerics.h>
#include <hearth/detail/atomic_file.hpp>
#include <hearth/train/safetensors.hpp>

#include <bit>
#include <fstream>

#include "io/json.hpp"
#include "train/tensor_bytes.hpp"

namespace hearth {
namespace {

using detail::Json;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kLargestHeader = uint64_t{16} << 20;
constexpr size_t kMostDimensions = 64;
constexpr const char* kMetadata = "__metadata__";

using NamedType = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<NamedType, 16> kTypes{{
    {"BOOL", at::kBool},
    {"U8", at::kByte},
    {"I8", at::kChar},
    {"U16", at::kUInt16},
    {"I16", at::kShort},
    {"U32", at::kUInt32},
    {"I32", at::kInt},
    {"U64", at::kUInt64},
    {"I64", at::kLong},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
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

/// In quotes, on one line and of a length to read.
std::string in_quotes(const std::string& text) {
  return Json(text.substr(0, 200)).dump(-1, ' ', false, Json::error_handler_t::replace);
}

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
  const std::vector<int64_t> shape = counts(fields, "shape", where);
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

Safetensors read_safetensors(const std::filesystem::path& path) {
  const std::string file = path.string();
  std::error_code error;
  TORCH_CHECK(!std::filesystem::is_directory(path, error), file, ": this is a folder, not a file");
  TORCH_CHECK(std::filesystem::is_regular_file(path, error), file, ": cannot open this file");
  std::ifstream in(path, std::ios::binary | std::ios::ate);
  TORCH_CHECK(in, file, ": cannot open this file");
  const auto size = static_cast<uint64_t>(in.tellg());
  const auto read = [&](void* to, uint64_t bytes) {
    TORCH_CHECK(in.read(static_cast<char*>(to), static_cast<std::streamsize>(bytes)), file,
                ": the file is cut short");
  };
  in.seekg(0);
  uint64_t length = 0;
  read(&length, sizeof(length));
  TORCH_CHECK((length & 0xffffffff) != 0x04034b50, file,
              ": this is a zip archive, as torch.save writes; expected safetensors");
  TORCH_CHECK(length <= kLargestHeader, file, ": not safetensors, or its header of ", length,
              " bytes is beyond the limit of 16 MiB");
  TORCH_CHECK(length <= size - sizeof(length), file, ": the file is cut short within its header");
  std::string text(length, ' ');
  read(text.data(), length);

  Safetensors content;
  std::vector<Entry> entries;
  const Json header = detail::parse_json_object(text, file + ": the header");
  for (const auto& [name, fields] : header.items()) {
    if (name != kMetadata) {
      entries.push_back(read_entry(name, fields, file));
    } else if (!fields.is_null()) {
      TORCH_CHECK(fields.is_object() && std::ranges::all_of(fields, &Json::is_string), file,
                  ": the metadata is not a map of strings");
      fields.get_to(content.metadata);
    }
  }
  check_layout(entries, static_cast<int64_t>(size - sizeof(length) - length), file);
  for (const Entry& entry : entries) {
    const at::Tensor tensor = at::empty(entry.shape, entry.dtype);
    read(tensor.mutable_data_ptr(), tensor.nbytes());
    TORCH_CHECK(entry.dtype != at::kBool ||
                    detail::bytes_of(tensor).find_first_not_of("\0\1", 0, 2) == std::string::npos,
                file, ": tensor ", in_quotes(entry.name), " is BOOL but holds more than 0 and 1");
    content.tensors.emplace(entry.name, tensor);
  }
  return content;
}

void write_safetensors(const std::filesystem::path& path, const Safetensors& content) {
  const std::string file = path.string();
  std::vector<std::pair<std::string, at::Tensor>> order;
  for (const auto& [name, tensor] : content.tensors) {
    TORCH_CHECK(name != kMetadata, file, ": the name ", kMetadata, " is reserved");
    TORCH_CHECK(tensor.defined() && tensor.layout() == at::kStrided, file, ": tensor ",
                in_quotes(name), " is undefined or sparse");
    order.emplace_back(name, tensor);
  }
  // The widest come first, so that a reader that maps the file finds every tensor aligned.
  std::ranges::stable_sort(order, {}, [](const auto& e) { return -e.second.element_size(); });

  Json header = Json::object();
  if (!content.metadata.empty()) header[kMetadata] = content.metadata;
  size_t position = 0;
  for (const auto& [name, tensor] : order) {
    const auto* type = std::ranges::find(kTypes, tensor.scalar_type(), &NamedType::second);
    TORCH_CHECK(type != kTypes.end(), file, ": safetensors cannot hold tensor ", in_quotes(name),
                " of type ", tensor.scalar_type());
    header[name] = {{"dtype", type->first},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {position, position + tensor.nbytes()}}};
    position += tensor.nbytes();
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::type_error&) {
    TORCH_CHECK(false, file, ": names and metadata must be UTF-8");
  }
  const uint64_t length = (text.size() + 7) / 8 * 8;
  TORCH_CHECK(length <= kLargestHeader, file, ": the header would be beyond the limit of 16 MiB");
  text.resize(length, ' ');

  detail::AtomicFile out(path);
  out.write({reinterpret_cast<const char*>(&length), sizeof(length)});
  out.write(text);
  for (const auto& entry : order) out.write(detail::bytes_of(detail::packed(entry.second)));
  out.commit();
}

}  // namespace hearth
