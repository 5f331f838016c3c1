// Only this file parses arguments, since CLI11 is slow to compile.
#include <hearth/version.hpp>

#include "cli/commands.hpp"
#include "common/data_flags.hpp"
#include "common/hardware_flags.hpp"
#include "common/program.hpp"

namespace hearth::cli {
namespace {

void add_info(CLI::App& app, InfoArguments& a) {
  CLI::App& command =
      *app.add_subcommand("info", "Print the machine, the settings and the reason for each");
  command.add_option("--topology", a.topology,
                     "Describe the machine in this hwloc XML file instead");
  example::add_hardware_flags(command, a.hardware);
  command.add_flag("--json", a.json, "Print one JSON object");
  command.callback([&] { run_info(a); });
}

void refuse_flags(const CLI::App& command, const std::vector<std::string>& flags, const char* why) {
  for (const std::string& flag : flags) {
    if (command.count(flag) > 0) throw CLI::ValidationError(flag, why);
  }
}

void add_data(CLI::App& app, DataArguments& a) {
  CLI::App& command = *app.add_subcommand(
      "data", "Summarise market data, an edge list or a graph's folder, and say what goes unused");
  command.add_option("FILE", a.path, "A file or a folder")->required();
  using enum DataKind;
  example::add_choice(command, "--as", a.kind, {{"bars", Bars}, {"edges", Edges}, {"graph", Graph}},
                      "What to read it as; by default bars");
  example::add_table_flags(command, a.market,
                           c10::str(example::kBarRoles, "; for graphs ", example::kGraphRoles));
  example::add_bar_flags(command, a.market);
  example::add_edge_flags(command, a.graph);
  command.add_flag("--compact-ids", a.compact_ids, "Count only the node ids that occur");
  command.add_flag("--json", a.json, "Print one JSON object");
  command.callback([&] {
    if (a.kind != Edges) refuse_flags(command, {"--compact-ids"}, "this needs --as edges");
    if (a.kind == Bars) {
      refuse_flags(command, {"--directed", "--undirected", "--text-ids"},
                   "this needs --as edges or --as graph");
    } else {
      refuse_flags(command, {"--date-order", "--symbol-name", "--symbol-pattern"},
                   "this is for bars");
    }
    run_data(a);
  });
}

void add_tokenize(CLI::App& app, TokenizeArguments& a) {
  CLI::App& command = *app.add_subcommand(
      "tokenize", "Print the token ids of a text file, without adding special tokens");
  command.add_option("--model", a.model, "A folder with a tokenizer.json, or that file")
      ->required();
  command.add_option("FILE", a.path, "The text")->required();
  example::add_encoding_flag(command, a.encoding);
  command.add_flag("--crlf-as-lf", a.crlf_as_lf, "Read CRLF line ends as LF");
  command.add_flag("--json", a.json, "Print one JSON object");
  command.callback([&] { run_tokenize(a); });
}

void add_bench(CLI::App& app, BenchArguments& a) {
  CLI::App& command = *app.add_subcommand(
      "bench", "Train reference models and the fused kernels, and time and watch them");
  const CLI::Range positive(int64_t{1}, int64_t{10'000'000});
  std::vector<std::string> names{"all"};
  for (const WorkloadInfo& workload : kWorkloads) names.emplace_back(workload.name);
  command.add_option("WORKLOADS", a.workloads, "By default all")->check(CLI::IsMember(names));
  auto* data =
      command.add_option("--data", a.data, "Bars to train on; without them, some are generated");
  command
      .add_option("--symbol", a.symbol,
                  "Of several in the data; by default the one with the most bars")
      ->needs(data);
  example::add_market_flags(command, a.market);
  command.add_option("--steps", a.steps, "To time, after 5 that warm up")->check(positive);
  auto* batch =
      command.add_option("--batch", a.batch, "Each workload has its own default")->check(positive);
  command
      .add_flag("--find-batch-size", a.find_batch_size, "Take the batch with the best throughput")
      ->excludes(batch);
  command.add_option("--lr", a.learning_rate, "AdamW's")->check(CLI::PositiveNumber);
  command.add_option("--seed", a.seed, "Of the weights and the batches");
  auto* baseline = command.add_option("--baseline", a.baseline,
                                      "Compare with this file, and fail on a regression");
  command.add_option("--threshold", a.threshold, "The share that a figure may grow by")
      ->check(CLI::NonNegativeNumber)
      ->needs(baseline);
  command.add_option("--save-baseline", a.save_baseline, "Write this run as a baseline");
  command.add_option("--output", a.output, "Write the results as JSON");
  command.add_option("--html", a.html, "Write a page with plots");
  example::add_hardware_flags(command, a.hardware);
  command.add_flag("--json", a.json, "End with one JSON object on standard output");
  command.callback([&] { run_bench(a); });
}

}  // namespace
}  // namespace hearth::cli

int main(int argc, char** argv) {
  using namespace hearth::cli;
  InfoArguments info;
  DataArguments data;
  TokenizeArguments tokenize;
  BenchArguments bench;
  return example::run_program(
      "hearth", "Hardware-aware training for LibTorch.", argc, argv, [&](CLI::App& app) {
        app.set_version_flag("--version", HEARTH_VERSION_STRING);
        app.require_subcommand(0, 1);  // Requiring one would hide which word was mistyped.
        app.callback([&] {
          if (app.get_subcommands().empty()) throw CLI::RequiredError("A subcommand");
        });
        add_info(app, info);
        add_data(app, data);
        add_tokenize(app, tokenize);
        add_bench(app, bench);
      });
}
