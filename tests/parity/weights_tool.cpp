// The C++ side of test_safetensors.py and test_torch_save.py.
#include <hearth/nn/gat_conv.hpp>
#include <hearth/train/weights.hpp>

#include <iostream>

int main(int argc, char** argv) {
  const std::vector<std::string> args(argv + 1, argv + argc);
  if (args.size() == 3 && args[0] == "copy") {
    hearth::write_safetensors(args[2], hearth::read_safetensors(args[1]));
    return 0;
  }
  if (args.size() == 3 && args[0] == "convert") {
    try {
      hearth::write_safetensors(args[2], {hearth::read_weights(args[1])});
      return 0;
    } catch (const c10::Error& error) {
      std::cerr << error.what_without_backtrace() << '\n';
      return 1;
    }
  }
  if (args.size() == 3 && args[0] == "tied") {
    torch::nn::Module model;
    model.register_parameter("head", model.register_parameter("table", at::zeros({3, 2})));
    model.register_parameter("bias", at::zeros({3}));
    hearth::load_weights(model, args[1]);
    hearth::save_weights(model, args[2], {.tied_once = true});
    return 0;
  }
  if (args.size() != 2 || args[0] != "gat") {
    std::cerr << "usage: copy FROM TO | convert FROM TO | tied FROM TO | gat FOLDER\n";
    return 2;
  }
  const std::filesystem::path folder = args[1];
  const auto in = hearth::read_safetensors(folder / "inputs").tensors;
  hearth::nn::GATConv conv(hearth::nn::GATConvOptions(6, 4).heads(3).edge_dim(2).residual(true));
  const auto run = [&] { return conv(in.at("x"), in.at("edges"), in.at("edge_attr")); };
  hearth::save_weights(*conv, folder / "cpp_weights");
  hearth::TensorMap out{{"cpp_weights", run()}};
  hearth::load_weights(*conv, folder / "python_weights");
  out["python_weights"] = run();
  hearth::write_safetensors(folder / "outputs", {out});
}
