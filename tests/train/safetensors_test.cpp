#include <hearth/detail/atomic_file.hpp>

#include "io/crc32.hpp"
#include "support/small_run.hpp"

namespace hearth::testing {
namespace {

std::string file_with(const std::string& header, size_t data_bytes, uint64_t length = 0) {
  if (length == 0) length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, 2);
}

std::string entry(const char* dtype, const char* shape, const char* offsets) {
  return c10::str(R"({"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":)", offsets,
                  "}");
}

TEST(Safetensors, ChecksTheHeaderBeforeItAllocates) {
  TempFolder folder;
  const HardwareManager hw({.device = "cpu"});
  const auto one = [](const std::string& fields) { return R"({"a":)" + fields + "}"; };
  const std::string four = entry("F32", "[1]", "[0,4]");
  const std::vector<std::pair<std::string, const char*>> cases{
      {"", "cut short"},
      {"PK\3\4 and so on", "zip archive"},
      {file_with("{}", 0, UINT64_MAX), "beyond the limit"},
      {file_with("{}", 0, 3), "cut short within its header"},
      {file_with("[]", 0), "not a JSON object"},
      {file_with("{", 0), "not valid JSON"},
      {file_with(one(std::string(1 << 20, '[')), 0), "nests deeper"},
      {file_with(one("1e999"), 0), "out of range"},
      {file_with(one("1"), 0), "no dtype"},
      {file_with(R"({"__metadata__":{"a":1}})", 0), "map of strings"},
      {file_with(one(entry("F31", "[1]", "[0,4]")), 4), "unsupported dtype"},
      {file_with(one(entry("F32", "[-1]", "[0,4]")), 4), "no valid shape"},
      {file_with(one(entry("F32", "[1]", "[4,0]")), 4), "no valid data_offsets"},
      {file_with(one(entry("F32", "[2]", "[0,4]")), 4), "needs 8 bytes"},
      {file_with(one(entry("F32", "[0,4294967296,4294967296]", "[0,0]")), 0), "too large"},
      {file_with(one(entry("U8", "[1000000000]", "[0,1000000000]")), 4), "cut short within tensor"},
      {file_with(one(entry("F32", "[1]", "[4,8]")), 8), "after a gap"},
      {file_with(one(four + R"(,"b":)" + four), 4), "overlaps"},
      {file_with(one(four), 9), "5 bytes follow"}};
  hw.reset_peak_memory();
  const uint64_t before = hw.memory_stats().peak;
  for (const auto& test : cases) {
    const std::string error = error_of([&] { read_safetensors(folder.write("bad", test.first)); });
    EXPECT_THAT(error, ::testing::AllOf(HasSubstr("bad: "), HasSubstr(test.second)));
  }
  EXPECT_EQ(hw.memory_stats().peak, before);
  EXPECT_ERROR(
      read_safetensors(folder.write("b", file_with(one(entry("BOOL", "[1]", "[0,1]")), 1))),
      "more than 0 and 1");
}

TEST(Weights, ListsEveryFaultAndLeavesTheModuleUntouched) {
  SmallModel model;
  const Tensor before = model.norm->weight.clone();
  TensorMap weights = weights_of(SmallModel());
  weights["norm.weight"] = at::full({4}, 7, at::kHalf);
  weights.erase("linear.bias");
  weights["extra"] = at::zeros({1});
  weights["norm.bias"] = at::zeros({5});
  EXPECT_ERROR(load_weights(model, weights),
               "Missing: linear.bias. Unexpected: extra. Misshapen: norm.bias is [5], not [4].");
  EXPECT_ERROR(load_weights(model, weights, {.strict = false}), "Misshapen");
  EXPECT_TRUE(model.norm->weight.equal(before));

  weights["norm.bias"] = at::zeros({4});
  const LoadedWeights report = load_weights(model, weights, {.strict = false});
  EXPECT_EQ(report.missing, std::vector<std::string>{"linear.bias"});
  EXPECT_EQ(report.unexpected, std::vector<std::string>{"extra"});
  EXPECT_TRUE(model.norm->weight.equal(at::full({4}, 7.0)));
}

TEST(Weights, TakesTiedWeightsByEitherNameAndAModelOutOfACheckpoint) {
  torch::nn::Module tied;
  const Tensor w = tied.register_parameter("embedding", at::zeros({2}));
  tied.register_parameter("head", w);
  load_weights(tied, TensorMap{{"head", at::ones({2})}});
  EXPECT_EQ(w.sum().item<int>(), 2);

  const TempFolder folder;
  SmallRun run;
  run.state.save(folder.path() / "run");
  SmallModel model;
  EXPECT_ERROR(load_weights(model, folder.path() / "run"), "as in a checkpoint");
  EXPECT_ERROR(load_weights(model, folder.path()), "this is a folder");
  load_weights(model, folder.path() / "run", {.prefix = "model."});
  EXPECT_TRUE(close(model.linear->weight, run.model.linear->weight, 0));
}

TEST(Weights, ReadsAndWritesTheSmallFloatsInAnyStrides) {
  const TempFolder folder;
  const Tensor bytes = at::arange(6, at::kByte).view({2, 3});
  for (const at::ScalarType dtype : {at::kFloat8_e4m3fnuz, at::kFloat8_e5m2fnuz,
                                     at::kFloat8_e8m0fnu, at::ScalarType::Float4_e2m1fn_x2}) {
    write_safetensors(folder.path() / "a", {{{"b", bytes.view(dtype).t()}}});
    torch::nn::Module module;
    const Tensor target = module.register_buffer("b", at::zeros_like(bytes).view(dtype).t());
    load_weights(module, folder.path() / "a");
    EXPECT_TRUE(target.t().view(at::kByte).equal(bytes)) << dtype;
    EXPECT_EQ(read_safetensors(folder.path() / "a").tensors.at("b").scalar_type(), dtype);
  }
}

TEST(Weights, RefusesWhatItCannotConvertBeforeItChangesAnything) {
  TempFolder folder;
  torch::nn::Module module;
  const Tensor first = module.register_buffer("a", at::zeros({1}));
  module.register_buffer("b", at::zeros({1}));
  const auto with_second = [&](const char* dtype, const char* shape) {
    const std::string header =
        R"({"a":)" + entry("U8", "[1]", "[0,1]") + R"(,"b":)" + entry(dtype, shape, "[1,2]") + "}";
    return folder.write("file", file_with(header, 2));
  };
  EXPECT_ERROR(load_weights(module, with_second("F4", "[2]")), "cannot turn b");
  EXPECT_ERROR(load_weights(module, with_second("F4", "[2,1]")), "must be even");
  EXPECT_ERROR(load_weights(module, with_second("BOOL", "[1]")), "more than 0 and 1");
  EXPECT_EQ(first.item<int>(), 0);
  load_weights(module, with_second("I8", "[1]"));
  EXPECT_EQ(first.item<int>(), 2);
}

TEST(Weights, FillsAnExpandedBufferAndRowsLongerThanAPiece) {
  const TempFolder folder;
  torch::nn::Module module;
  const Tensor rows = module.register_buffer("rows", at::zeros({2, 1'100'000}));
  const Tensor ids = module.register_buffer("ids", at::zeros({3}).expand({2, 3}));
  const TensorMap saved{{"rows", at::rand({1'100'000, 2}, at::kDouble).t()},
                        {"ids", at::rand({3}).expand({2, 3})}};
  write_safetensors(folder.path() / "a", {saved});
  load_weights(module, folder.path() / "a");
  EXPECT_TRUE(rows.equal(saved.at("rows").to(at::kFloat)));
  EXPECT_TRUE(ids.equal(saved.at("ids")));
}

TEST(Weights, LoadsShardsThroughTheirIndex) {
  TempFolder folder;
  torch::nn::Linear linear(2, 1);
  write_safetensors(folder.path() / "one", {{{"bias", at::full({1}, 3.0)}}});
  write_safetensors(folder.path() / "two", {{{"weight", at::ones({1, 2})}}});
  folder.write("cut", read_file(folder.path() / "two").substr(0, 20));
  const auto index = [&](const std::string& place) {
    return folder.write("model.safetensors.index.json",
                        R"({"weight_map":{"bias":"one","weight":)" + place + "}}");
  };
  for (const auto& [place, message] : {std::pair(R"("three")", "three: cannot open"),
                                       {R"("cut")", "cut: the file is cut short"},
                                       {R"("one")", "\"weight\" is not in its shard \"one\""},
                                       {R"("../two")", "outside the index's folder"},
                                       {"2", "has no file name"},
                                       {"", "not valid JSON"}}) {
    EXPECT_ERROR(load_weights(*linear, index(place)), message);
  }
  EXPECT_ERROR(load_weights(*linear, folder.write("config.json", "{}")), "no \"weight_map\"");
  EXPECT_NE(linear->bias.item<int>(), 3);
  EXPECT_EQ(read_safetensors(index(R"("two")")).tensors.size(), 2);
  load_weights(*linear, folder.path());
  EXPECT_EQ(linear(at::ones({2})).item<int>(), 5);
}

TEST(AtomicFile, RefusesASecondWriterAndKeepsLinks) {
  TempFolder folder;
  folder.write("target", "old");
  folder.write("target.partial", "left by a killed process");
  std::filesystem::create_symlink("target", folder.path() / "link");
  detail::AtomicFile file(folder.path() / "link");
  file.write("new");
  EXPECT_ERROR(detail::AtomicFile(folder.path() / "target"), "another process");
  EXPECT_EQ(read_file(folder.path() / "target"), "old");
  file.commit();
  EXPECT_EQ(read_file(folder.path() / "target"), "new");
  EXPECT_TRUE(std::filesystem::is_symlink(folder.path() / "link"));
  EXPECT_ERROR(detail::AtomicFile(folder.path()), "not a regular file");
}

TEST(Crc32, GivesTheStandardCheckValue) {
  EXPECT_EQ(detail::crc32("123456789"), 0xcbf43926);
  EXPECT_EQ(detail::crc32("456789", detail::crc32("123")), 0xcbf43926);
}

}  // namespace
}  // namespace hearth::testing
