// Every parser of Hearth's own, behind one call. Each must succeed or throw c10::Error.
#pragma once

#include <hearth/bench/performance_tracker.hpp>
#include <hearth/data/characters.hpp>
#include <hearth/data/graph_files.hpp>
#include <hearth/data/market_files.hpp>
#include <hearth/models/causal_lm_config.hpp>
#include <hearth/models/tokenizer.hpp>
#include <hearth/train/training_state.hpp>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>

#include <fstream>

#include "train/checkpoint_file.hpp"

namespace hearth::testing {

/// With the checksum made right, so that what comes after it is reached. An optimizer's archive is
/// left out, since its parser is LibTorch's.
inline void load_repaired(TrainingState& state, const std::filesystem::path& file) {
  TensorMap tensors = read_safetensors(file).tensors;
  tensors.erase("optimizer.archive");
  detail::write_checkpoint(file.string() + ".whole", tensors);
  state.load(file.string() + ".whole");
}

inline void load_checkpoint(const std::filesystem::path& file) {
  const at::Tensor weight = at::zeros({2}).requires_grad_();
  torch::optim::SGD optimizer({weight}, 0.1);
  WarmupCosine schedule(optimizer, {.total_steps = 5});
  GradScaler scaler;
  int64_t steps = 0;
  std::string text;
  at::Tensor average = at::zeros({2});
  TrainingState state;
  state.add("schedule", schedule)
      .add("scaler", scaler)
      .add("steps", steps)
      .add("text", text)
      .add("average", average);
  load_repaired(state, file);
}

inline void load_optimizer(const std::filesystem::path& file) {
  torch::optim::Adam optimizer({at::zeros({2}).requires_grad_()});
  at::Tensor edges = at::eye(2).to_sparse();
  load_repaired(TrainingState().add("optimizer", optimizer).add("edges", edges), file);
}

/// Gives the file a second name. A copy would fail whenever libFuzzer's timer interrupts it.
inline void link_as(const std::filesystem::path& file, const std::filesystem::path& name) {
  std::filesystem::remove(name);
  std::filesystem::create_hard_link(file, name);
}

inline void read_index(const std::filesystem::path& file) {
  const std::filesystem::path shard = file.parent_path() / "shard";
  if (!std::filesystem::exists(shard)) write_safetensors(shard, {{{"a", at::zeros({1})}}});
  const std::string index = file.string() + ".json";
  link_as(file, index);
  read_safetensors(index);
}

/// A folder beside the file, whose name begins with the file's, and that holds it as `name`.
inline std::filesystem::path in_folder(const std::filesystem::path& file, const char* name) {
  std::filesystem::path folder = file.string() + ".folder";
  std::filesystem::create_directories(folder);
  link_as(file, folder / name);
  return folder;
}

/// Reads the file as one of a graph's folder, beside good ones for three nodes.
inline void read_graph_with(const std::filesystem::path& file, const std::string& name) {
  const std::filesystem::path folder = in_folder(file, name.c_str());
  for (const auto& [other, text] :
       {std::pair{"nodes.csv", "id,label,split\n0,0,train\n1,1,val\n2,0,test\n"},
        {"features.csv", "1\n2\n3\n"},
        {"edges.csv", "source,target\n"}}) {
    if (other != name) std::ofstream(folder / other) << text;
  }
  data::read_node_dataset(folder);
}

inline void use_tokenizer(const std::filesystem::path& file) {
  const auto tokenizer = models::Tokenizer::load(file);
  std::vector<int64_t> ids;
  try {
    ids = tokenizer.encode("a ab, 12 €\n<end>");
  } catch (const c10::Error&) {
    return;  // A tokenizer may lack some bytes. That error is about the text, and not the file.
  }
  std::ignore = tokenizer.decode(ids);
}

using Parser = void (*)(const std::filesystem::path&);

inline const std::map<std::string, Parser> kParsers{
    {"baseline", [](const auto& file) { read_baseline(file); }},
    {"characters", [](const auto& file) { data::read_characters(file); }},
    {"checkpoint", load_checkpoint},
    {"config", [](const auto& file) { models::read_config(in_folder(file, "config.json")); }},
    {"edges", [](const auto& file) { data::read_edge_list(file); }},
    {"features", [](const auto& file) { read_graph_with(file, "features.csv"); }},
    {"index", read_index},
    {"market",
     [](const auto& file) {
       data::format_time(data::summarize_market_data(file).first_time.value_or(0));
     }},
    {"matrix", [](const auto& file) { data::read_matrix_market(file); }},
    {"nodes", [](const auto& file) { read_graph_with(file, "nodes.csv"); }},
    {"npy", [](const auto& file) { std::ignore = data::map_npy(file).contiguous(); }},
    {"optimizer", load_optimizer},
    {"safetensors", [](const auto& file) { detail::read_checkpoint(file); }},
    {"tokenizer", use_tokenizer}};

/// Returns the message of the error, or nothing if the file was read.
inline std::string parse(const std::string& parser, const std::filesystem::path& file) {
  try {
    kParsers.at(parser)(file);
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  }
  return {};
}

}  // namespace hearth::testing
