// NumPy's .npy format: a magic string, a version, a length, a Python dict, and the values.
#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <hearth/data/graph_files.hpp>
#include <sys/mman.h>
#include <unistd.h>

#include <charconv>
#include <cstring>
#include <map>
#include <regex>

namespace hearth::data {
namespace {

/// A private mapping of a whole file.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path) {
    std::error_code error;
    size_ = std::filesystem::file_size(path, error);
    TORCH_CHECK(!error, path.string(), ": cannot be read: ", error.message());
    TORCH_CHECK(size_ > 0, path.string(), ": the file is empty; expected a NumPy array");
    const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    TORCH_CHECK(file >= 0, path.string(),
                ": cannot be read: ", std::generic_category().message(errno));
    const auto closer = c10::make_scope_exit([file] { ::close(file); });
    // Without MAP_NORESERVE, Linux refuses a writable mapping that is larger than memory.
    start_ = ::mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file, 0);
    TORCH_CHECK(start_ != MAP_FAILED, path.string(),
                ": cannot be mapped: ", std::generic_category().message(errno));
    // Reading ahead of each row would push the useful pages out, in a file that memory cannot hold.
    const auto memory = static_cast<size_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
    if (size_ > memory / 2) ::madvise(start_, size_, MADV_RANDOM);
  }
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() { ::munmap(start_, size_); }

  [[nodiscard]] char* data() const { return static_cast<char*>(start_); }
  [[nodiscard]] std::string_view bytes() const { return {data(), size_}; }

 private:
  void* start_ = nullptr;
  size_t size_ = 0;
};

class NpyHeader {
 public:
  NpyHeader(std::string name, std::string_view bytes) : name_(std::move(name)) {
    constexpr std::string_view kMagic = "\x93NUMPY";
    constexpr size_t kLengthAt = kMagic.size() + 2;  // After the major and the minor version.
    constexpr uint32_t kLongestHeader = 4096;
    TORCH_CHECK(bytes.starts_with(kMagic) && bytes.size() >= kLengthAt + sizeof(uint32_t), name_,
                ": not a .npy file",
                bytes.starts_with("PK")
                    ? " but an archive, as numpy.savez writes; use numpy.save"
                    : "; it is mapped into memory, so it cannot be compressed either");
    const int version = static_cast<uint8_t>(bytes[kMagic.size()]);
    TORCH_CHECK(version >= 1 && version <= 3, name_, ": the format's version is ", version,
                "; expected 1 to 3");
    const size_t length_bytes = version == 1 ? sizeof(uint16_t) : sizeof(uint32_t);
    uint32_t length = 0;
    std::memcpy(&length, bytes.data() + kLengthAt, length_bytes);
    TORCH_CHECK(length <= kLongestHeader, name_, ": the header has ", length,
                " bytes; the limit is ", kLongestHeader);
    size_ = kLengthAt + length_bytes + length;
    TORCH_CHECK(size_ <= bytes.size(), name_, ": the file ends within its header");
    text_ = bytes.substr(size_ - length, length);
  }

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] bool is_column_major() const {
    return field("fortran_order", "(True|False)") == "True";
  }

  [[nodiscard]] at::ScalarType type() const {
    static const std::map<std::string, at::ScalarType> types{
        {"<f2", at::kHalf}, {"<f4", at::kFloat}, {"<f8", at::kDouble},
        {"|i1", at::kChar}, {"<i2", at::kShort}, {"<i4", at::kInt},
        {"<i8", at::kLong}, {"|u1", at::kByte},  {"|b1", at::kBool}};
    const std::string name = field("descr", R"(['"]?([^'"]+))");
    const auto found = types.find(name);
    TORCH_CHECK(found != types.end(), name_, ": the type is ", name,
                "; expected little-endian floats or signed integers, uint8 or bool");
    return found->second;
  }

  [[nodiscard]] std::vector<int64_t> shape() const {
    const std::string list = field("shape", R"(\(([0-9, ]*)\))");
    const std::regex digits("[0-9]+");
    std::vector<int64_t> sizes;
    for (std::sregex_iterator match(list.begin(), list.end(), digits), end; match != end; ++match) {
      const std::string number = match->str();
      const auto parsed =
          std::from_chars(number.data(), number.data() + number.size(), sizes.emplace_back());
      TORCH_CHECK(parsed.ec == std::errc(), name_, ": the size ", number, " is too large");
    }
    return sizes;
  }

 private:
  /// The first group of `pattern`, which matches the value of `key`.
  [[nodiscard]] std::string field(const std::string& key, const std::string& pattern) const {
    std::smatch match;
    TORCH_CHECK(std::regex_search(text_, match, std::regex(key + R"(['"] *: *)" + pattern)), name_,
                ": the header has no valid ", key);
    return match[1];
  }

  std::string name_;
  std::string text_;
  size_t size_ = 0;
};

}  // namespace

at::Tensor map_npy(const std::filesystem::path& file) {
  const auto mapping = std::make_shared<MappedFile>(file);
  const NpyHeader header(file.string(), mapping->bytes());
  const at::ScalarType type = header.type();
  std::vector<int64_t> shape = header.shape();
  const auto held = static_cast<int64_t>(mapping->bytes().size() - header.size());
  auto needed = static_cast<int64_t>(c10::elementSize(type));
  TORCH_CHECK(header.size() % needed == 0, file.string(), ": the values start at byte ",
              header.size(), ", which is no multiple of their size");
  for (const int64_t size : shape) {
    TORCH_CHECK(!__builtin_mul_overflow(needed, std::max<int64_t>(size, 1), &needed), file.string(),
                ": the shape ", at::IntArrayRef(shape), " is too large");
  }
  if (std::ranges::count(shape, 0) > 0) needed = 0;
  TORCH_CHECK(held == needed, file.string(), ": the shape ", at::IntArrayRef(shape), " needs ",
              needed, " bytes of values, and the file has ", held);

  std::vector<int64_t> strides(shape.size());
  const bool column_major = header.is_column_major();
  int64_t stride = 1;
  for (size_t k = 0; k < shape.size(); ++k) {
    const size_t dimension = column_major ? k : shape.size() - 1 - k;
    strides[dimension] = stride;
    stride *= std::max<int64_t>(shape[dimension], 1);
  }
  return at::from_blob(mapping->data() + header.size(), shape, strides, [mapping](void*) {}, type);
}

}  // namespace hearth::data
