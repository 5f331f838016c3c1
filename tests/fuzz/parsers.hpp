// Every parser of Hearth's own, behind one call. Each must succeed or throw c10::Error.
#pragma once

#include <hearth/bench/performance_tracker.hpp>
#include <hearth/data/graph_files.hpp>
#include <hearth/data/market_files.hpp>
#include <hearth/train/training_state.hpp>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>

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

inline void read_index(const std::filesystem::path& file) {
  const std::filesystem::path shard = file.parent_path() / "shard";
  if (!std::filesystem::exists(shard)) write_safetensors(shard, {{{"a", at::zeros({1})}}});
  const std::string index = file.string() + ".json";
  std::filesystem::copy_file(file, index, std::filesystem::copy_options::overwrite_existing);
  read_safetensors(index);
}

using Parser = void (*)(const std::filesystem::path&);

inline const std::map<std::string, Parser> kParsers{
    {"baseline", [](const auto& file) { read_baseline(file); }},
    {"checkpoint", load_checkpoint},
    {"edges", [](const auto& file) { data::read_edge_list(file); }},
    {"index", read_index},
    {"market",
     [](const auto& file) {
       data::format_time(data::summarize_market_data(file).first_time.value_or(0));
     }},
    {"matrix", [](const auto& file) { data::read_matrix_market(file); }},
    {"optimizer", load_optimizer},
    {"safetensors", [](const auto& file) { detail::read_checkpoint(file); }}};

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
