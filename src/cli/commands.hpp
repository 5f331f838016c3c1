// The subcommands of `hearth`.
#pragma once

#include <hearth/data/graph_files.hpp>
#include <hearth/data/market_files.hpp>
#include <hearth/device/config.hpp>

#include <array>

namespace hearth::cli {

struct InfoArguments {
  HardwareConfig hardware;
  std::optional<std::string> topology;
  bool json = false;
};

void run_info(const InfoArguments& arguments);

enum class DataKind : uint8_t { Bars, Edges, Graph };

struct DataArguments {
  std::string path;
  DataKind kind = DataKind::Bars;
  data::MarketOptions market;  ///< Its options for tables hold for every kind.
  data::NodeDatasetOptions graph;
  bool compact_ids = false;
  bool json = false;
};

void run_data(const DataArguments& arguments);

struct TokenizeArguments {
  std::string model;
  std::string path;
  std::string encoding;
  bool crlf_as_lf = false;
  bool json = false;
};

void run_tokenize(const TokenizeArguments& arguments);

struct WorkloadInfo {
  std::string_view name;
  int64_t batch;
  bool on_market;
};

inline constexpr std::array<WorkloadInfo, 7> kWorkloads{{{"dqn", 128, true},
                                                         {"ppo", 256, true},
                                                         {"mamba2", 8, true},
                                                         {"tft", 32, true},
                                                         {"gat", 8, false},
                                                         {"attention", 2, false},
                                                         {"ffn", 8, false}}};

struct BenchArguments {
  HardwareConfig hardware;
  std::vector<std::string> workloads;
  std::optional<std::string> data;
  std::optional<std::string> symbol;
  data::MarketOptions market;
  int64_t steps = 200;
  std::optional<int64_t> batch;
  bool find_batch_size = false;
  double learning_rate = 1e-3;
  uint64_t seed = 0;
  std::optional<std::string> baseline;
  double threshold = 0.1;
  std::optional<std::string> save_baseline;
  std::optional<std::string> output;
  std::optional<std::string> html;
  bool json = false;
};

void run_bench(const BenchArguments& arguments);

}  // namespace hearth::cli
