#include <hearth/data/graph_files.hpp>
#include <unistd.h>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

using namespace std::string_literals;

constexpr size_t kHeaderBytes = 128;

/// A file of version 1, as NumPy writes it.
std::string npy(const std::string& type, const std::string& shape, const Tensor& values = {},
                const char* fortran = "False") {
  std::string bytes = "\x93NUMPY\x01\x00\x76\x00{'descr': '"s + type +
                      "', 'fortran_order': " + fortran + ", 'shape': " + shape + ", }";
  bytes.resize(kHeaderBytes - 1, ' ');
  bytes += '\n';
  return values.defined()
             ? bytes.append(static_cast<const char*>(values.const_data_ptr()), values.nbytes())
             : bytes;
}

Tensor mapped(const std::string& bytes) {
  return data::map_npy(TempFolder().write("a.npy", bytes));
}

TEST(Npy, MapsEachOrderAndType) {
  const Tensor values = at::arange(6, at::kFloat);
  EXPECT_TRUE(mapped(npy("<f4", "(2, 3)", values)).equal(values.view({2, 3})));
  EXPECT_TRUE(mapped(npy("<f4", "(2, 3)", values, "True")).equal(values.view({3, 2}).t()));
  EXPECT_TRUE(mapped(npy("<f2", "(6,)", values.to(at::kHalf))).equal(values.to(at::kHalf)));
  EXPECT_EQ(mapped(npy("<i8", "(0, 3)")).sizes(), at::IntArrayRef({0, 3}));
}

TEST(Npy, AWriteNeverReachesTheFile) {
  TempFolder folder;
  const auto file = folder.write("a.npy", npy("<f4", "(4,)", at::ones({4})));
  EXPECT_EQ(data::map_npy(file).mul_(2).sum().item<float>(), 8);
  EXPECT_EQ(data::map_npy(file).sum().item<float>(), 4);
}

TEST(Npy, MapsAFileLargerThanMemory) {
  constexpr int64_t kRowBytes = 1024;
  const int64_t rows = 2 * sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / kRowBytes;
  TempFolder folder;
  const auto file =
      folder.write("a.npy", npy("<f4", c10::str("(", rows, ", 256)"), at::ones({256})));
  std::filesystem::resize_file(file, kHeaderBytes + rows * kRowBytes);  // The rest is a hole.
  const Tensor picked = data::map_npy(file).index_select(0, at::tensor({rows - 1, int64_t{0}}));
  EXPECT_TRUE(picked.sum(1).equal(torch::tensor({0.0F, 256.0F})));
}

TEST(Npy, NamesWhatIsWrong) {
  const Tensor values = at::ones({5});
  EXPECT_ERROR(mapped(npy("<f4", "(2, 3)", values)),
               "a.npy: the shape [2, 3] needs 24 bytes of values, and the file has 20");
  EXPECT_ERROR(mapped(npy("<f4", "(2, 2)", values)), "needs 16 bytes");
  EXPECT_ERROR(mapped(npy(">f4", "(5,)", values)), "the type is >f4");
  EXPECT_ERROR(mapped(npy("|O", "(5,)", values)), "the type is |O");
  EXPECT_ERROR(mapped(npy("<f4", "(-5,)", values)), "no valid shape");
  EXPECT_ERROR(mapped(npy("<f4", "(4611686018427387904, 4)")), "is too large");
  EXPECT_ERROR(mapped(npy("<f4", "(5,)").substr(0, 50)), "ends within its header");
  EXPECT_ERROR(mapped("PK\x03\x04 and the rest of an archive"), "use numpy.save");
  EXPECT_ERROR(mapped(""), "the file is empty");
  EXPECT_ERROR(data::map_npy("absent.npy"), "absent.npy: cannot be read");
}

}  // namespace
}  // namespace hearth::testing
