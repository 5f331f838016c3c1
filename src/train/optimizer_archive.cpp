#include "train/optimizer_archive.hpp"

#include <c10/util/ScopeExit.h>
#include <hearth/runtime/detail/gradients.hpp>
#include <torch/serialize/archive.h>

#include <set>

#include "runtime/trained.hpp"
#include "train/tensor_bytes.hpp"

namespace hearth::detail {
namespace {

/// An archive that holds nothing is smaller than this.
constexpr size_t kEmptyArchiveBytes = 4096;

/// For each place in each group, whether the weight there was listed before. Empty if the archive
/// does not have the form that LibTorch's optimizers write.
std::vector<std::vector<bool>> repeats_in(torch::serialize::InputArchive& archive) {
  std::vector<std::vector<bool>> repeats;
  torch::serialize::InputArchive groups;
  if (!archive.try_read("param_groups", groups)) return repeats;
  std::set<std::string> seen;
  for (torch::serialize::InputArchive group;
       groups.try_read(c10::str("param_groups/", repeats.size()), group);) {
    std::vector<bool>& places = repeats.emplace_back();
    for (c10::IValue key;
         group.try_read(c10::str("params/", places.size()), key) && key.isString();)
      places.push_back(!seen.insert(key.toStringRef()).second);
  }
  return repeats;
}

/// LibTorch's `load` wants as many places as were saved, and leaves a weight that comes twice with
/// a null state. So each repeat gets a stand-in, which is returned.
std::vector<at::Tensor> add_stand_ins(torch::optim::Optimizer& optimizer,
                                      const std::vector<std::vector<bool>>& repeats) {
  std::vector<at::Tensor> stand_ins;
  auto& groups = optimizer.param_groups();
  for (size_t group = 0; group < std::min(groups.size(), repeats.size()); ++group) {
    std::vector<at::Tensor>& weights = groups[group].params();
    if (std::ranges::count(repeats[group], false) != std::ssize(weights)) continue;
    for (int64_t place = 0; place < std::ssize(repeats[group]); ++place) {
      if (repeats[group][place])
        weights.insert(weights.begin() + place, stand_ins.emplace_back(at::empty({0})));
    }
  }
  return stand_ins;
}

}  // namespace

at::Tensor archive_of(const torch::optim::Optimizer& optimizer) {
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::string bytes;
  archive.save_to([&](const void* data, size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  if (!optimizer.state().empty() && bytes.size() < kEmptyArchiveBytes) {
    torch::serialize::InputArchive written;
    written.load_from(bytes.data(), bytes.size());
    TORCH_CHECK(
        !written.keys().empty(),
        "TrainingState: this optimizer has state, but does not implement save() and load()");
  }
  return tensor_of(bytes);
}

void load_archive(torch::optim::Optimizer& optimizer, const at::Tensor& bytes) {
  std::optional<c10::Device> device = device_of(optimizer);
  for (const at::Tensor& weight : held_by(optimizer)) {
    if (weight.device() != device) device.reset();  // Each stays where it was saved.
  }
  torch::serialize::InputArchive archive;
  archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(), device);
  const std::vector<at::Tensor> stand_ins = add_stand_ins(optimizer, repeats_in(archive));
  const auto remove_stand_ins = c10::make_scope_exit([&] {
    for (const at::Tensor& stand_in : stand_ins) {
      optimizer.state().erase(stand_in.unsafeGetTensorImpl());
      for (auto& group : optimizer.param_groups())
        std::erase_if(group.params(), [&](const at::Tensor& t) { return t.is_same(stand_in); });
    }
  });
  optimizer.state().clear();  // `load` would keep what the archive does not replace.
  try {
    optimizer.load(archive);
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, "it is of another optimizer, or of other parameter groups: ",
                error.what_without_backtrace());
  }
}

}  // namespace hearth::detail
