// How a run treats its weights, as settings that a resume compares.
#pragma once

#include <map>
#include <string>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace hearth::detail {

/// Which weights are frozen and tied, their types, and their order in the optimizer.
std::map<std::string, std::string> weight_settings(const torch::nn::Module& model,
                                                   const torch::optim::Optimizer& optimizer);

}  // namespace hearth::detail
