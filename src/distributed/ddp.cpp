#include <fmt/format.h>
#include <hearth/device/log.hpp>
#include <hearth/distributed/ddp.hpp>
#include <hearth/runtime/detail/gradients.hpp>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/distributed/c10d/reducer.hpp>
#include <torch/nn/modules/embedding.h>

#include <list>
#include <unordered_set>

#include "distributed/connection.hpp"
#include "runtime/trained.hpp"

namespace hearth {
namespace {

using Tensors = std::vector<at::Tensor>;

/// Depends on every parameter, and gives none a gradient. So each one's hook runs in every
/// backward, whatever the loss used, and the buckets of all ranks fill.
struct ReachAll : torch::autograd::Function<ReachAll> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList parameters) {
    context->saved_data["count"] = static_cast<int64_t>(parameters.size());
    return at::zeros({});
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& /*grads*/) {
    return Tensors(context->saved_data["count"].toInt());
  }
};

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

/// A 1 for each tensor whose gradient must be averaged. A frozen one may have one from before.
std::string trained_flags(const Tensors& tensors) {
  std::string flags;
  for (const at::Tensor& t : tensors) flags += t.requires_grad() || t.grad().defined() ? '1' : '0';
  return flags;
}

std::string describe_layout(const at::Tensor& t) {
  return c10::str(t.sizes(), ' ', t.dtype(), " on ", t.device().type(),
                  t.layout() != at::kStrided || t.is_contiguous() ? "" : ", not row-major");
}

std::vector<bool> with_sparse_gradients(const Tensors& parameters, const torch::nn::Module& root) {
  std::unordered_set<const void*> sparse;
  const auto note = [&](const auto* table) {
    if (table != nullptr && table->options.sparse())
      sparse.insert(table->weight.unsafeGetTensorImpl());
  };
  const auto visit = [&](const torch::nn::Module& module) {
    note(module.as<torch::nn::Embedding>());
    note(module.as<torch::nn::EmbeddingBag>());
  };
  visit(root);
  for (const auto& module : root.modules(/*include_self=*/false)) visit(*module);
  // The gradient of a table that is tied to a head is dense.
  std::unordered_set<const void*> seen;
  for (const at::Tensor& p : root.parameters()) {
    if (!seen.insert(p.unsafeGetTensorImpl()).second) sparse.erase(p.unsafeGetTensorImpl());
  }
  std::vector<bool> flags;
  for (const at::Tensor& p : parameters) flags.push_back(sparse.contains(p.unsafeGetTensorImpl()));
  return flags;
}

/// Gloo aborts the process on tensors of different sizes, so the ranks first compare descriptions.
void check_alike(Ranks& ranks, const torch::nn::Module& module, int64_t bucket_bytes) {
  std::string own = fmt::format("buckets of {} bytes\n", bucket_bytes);
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : named) {
      own += fmt::format("{} {}{}\n", item.key(), describe_layout(item.value()),
                         item->requires_grad() ? "" : ", not trained");
    }
  }
  own += "nothing more\n";
  const std::vector<std::string> all = ranks.gather(own);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    std::istringstream first(all[0]);
    std::istringstream other(all[rank]);
    for (std::string a, b; std::getline(first, a) && std::getline(other, b);) {
      TORCH_CHECK(a == b, "DistributedDataParallel: the models differ: rank 0 has ", a,
                  " where rank ", rank, " has ", b);
    }
  }
}

/// Later parameters get their gradients first. The first ones get a small bucket, since nothing
/// is left for its transfer to overlap with.
std::vector<std::vector<size_t>> buckets_for(const Tensors& parameters,
                                             const std::vector<bool>& sparse, int64_t bytes) {
  const std::vector<size_t> limits{
      static_cast<size_t>(std::min<int64_t>(c10d::kDefaultFirstBucketBytes, bytes)),
      static_cast<size_t>(bytes)};
  auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(parameters, limits, sparse));
  std::ranges::reverse(buckets);
  return buckets;
}

/// The sparse gradient of an embedding that was not used.
at::Tensor no_rows_of(const at::Tensor& table) {
  std::vector<int64_t> rows = table.sizes().vec();
  rows[0] = 0;
  return at::sparse_coo_tensor(at::empty({1, 0}, table.options().dtype(at::kLong)),
                               at::empty(rows, table.options()), table.sizes());
}

/// For a scope. A tensor that is frozen on this rank must still take part if another trains it.
class Unfrozen {
 public:
  explicit Unfrozen(const Tensors& tensors) {
    std::ranges::remove_copy_if(tensors, std::back_inserter(frozen_), &at::Tensor::requires_grad);
    for (const at::Tensor& tensor : frozen_) tensor.set_requires_grad(true);
  }
  ~Unfrozen() {
    for (const at::Tensor& tensor : frozen_) tensor.set_requires_grad(false);
  }
  Unfrozen(const Unfrozen&) = delete;
  Unfrozen& operator=(const Unfrozen&) = delete;

 private:
  Tensors frozen_;
};

/// Gives a table's gradient the layout that its bucket was made for, whatever the loss did with it.
class LayoutHook {
 public:
  LayoutHook(const at::Tensor& table, bool sparse)
      : accumulator_(torch::autograd::impl::grad_accumulator(table)),
        key_(accumulator_->add_post_hook(std::make_unique<Convert>(table, sparse))) {}
  ~LayoutHook() { accumulator_->del_post_hook(key_); }
  LayoutHook(const LayoutHook&) = delete;
  LayoutHook& operator=(const LayoutHook&) = delete;

 private:
  struct Convert : torch::autograd::FunctionPostHook {
    Convert(at::Tensor weight, bool wanted) : table(std::move(weight)), sparse(wanted) {}
    Tensors operator()(const Tensors& outputs, const Tensors& /*inputs*/) override {
      at::Tensor& grad = table.mutable_grad();
      if (grad.defined() && grad.is_sparse() != sparse)
        grad = sparse ? grad.to_sparse(1) : grad.to_dense();
      return outputs;
    }
    at::Tensor table;
    bool sparse;
  };

  decltype(torch::autograd::impl::grad_accumulator(at::Tensor())) accumulator_;
  uintptr_t key_;
};

}  // namespace

class DistributedDataParallel::Reducer : public c10d::Reducer {
 public:
  using c10d::Reducer::Reducer;

  /// LibTorch 2.14 takes a list of bucket sizes after the arguments of 2.10.
  template <class... Args>
  static std::unique_ptr<Reducer> make(const Args&... args) {
    if constexpr (std::is_constructible_v<c10d::Reducer, const Args&...>) {
      return std::make_unique<Reducer>(args...);
    } else {
      return std::make_unique<Reducer>(args..., std::vector<int64_t>());
    }
  }

  std::shared_ptr<void> layout_hooks;

  [[nodiscard]] bool covers_exactly(const Tensors& tensors) const {
    return std::ranges::equal(params_, tensors, &at::Tensor::is_same);
  }

  void backward(const at::Tensor& loss) {
    const Unfrozen unfrozen(params_);
    // LibTorch counts an absent gradient as zero only where it is dense.
    for (size_t i = 0; i < params_.size(); ++i) {
      at::Tensor& grad = params_[i].mutable_grad();
      if (expect_sparse_gradients_[i] && !grad.defined()) grad = no_rows_of(params_[i]);
    }
    const at::AutoGradMode with_graph(true);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Tensors roots{ReachAll::apply(at::TensorList(params_))};
    local_used_map_.zero_();  // Gradients that were since dropped have left marks there.
    prepare_for_forward();
    {
      // LibTorch would advise against a flag that users neither set nor can change.
      IgnoreWarnings ignore;
      const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
      prepare_for_backward(roots);
    }
    if (loss.defined()) roots.push_back(loss);
    torch::autograd::backward(roots);
    for (size_t i = 0; i < params_.size(); ++i) {
      at::Tensor& grad = params_[i].mutable_grad();
      if (expect_sparse_gradients_[i] && grad._nnz() == 0) grad.reset();
    }
  }
};

DistributedDataParallel::DistributedDataParallel(ProcessGroup& group, torch::nn::Module& module,
                                                 const DistributedDataParallelOptions& options)
    : group_(group), module_(module), options_(options) {
  TORCH_CHECK(options.bucket_bytes > 0, "DistributedDataParallel: bucket_bytes must be above 0");
  if (group.world_size() == 1) return;
  check_alike(group, module, options.bucket_bytes);
  shared_ = detail::without_repeats(module.parameters());
  broadcast(shared_);
  broadcast_buffers();
  settle_trained();
  announce();
}

bool DistributedDataParallel::holds_any(const Tensors& tensors) const {
  return detail::outside_of(shared_, tensors).size() < tensors.size();
}

void DistributedDataParallel::include(const torch::optim::Optimizer& optimizer) {
  adopt(detail::held_by(optimizer));
  agree();
}

void DistributedDataParallel::exclude(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined() && !holds_any({tensor}),
              "DistributedDataParallel: the tensor to exclude is undefined or already averaged");
  local_.push_back(tensor);
  trained_.clear();  // So that the ranks agree anew.
}

void DistributedDataParallel::adopt(const Tensors& tensors) {
  if (group_.world_size() == 1) return;
  const Tensors fresh = detail::outside_of(
      adopted_, detail::outside_of(local_, detail::outside_of(shared_, tensors)));
  adopted_.insert(adopted_.end(), fresh.begin(), fresh.end());
}

void DistributedDataParallel::agree() {
  if (group_.world_size() == 1) return;
  const bool changed = !adopted_.empty() || trained_flags(shared_) != trained_;
  const at::Tensor changes = at::tensor({changed ? 1.0 : 0.0}, at::kDouble);
  ranks().start_sum(changes)();
  if (*changes.const_data_ptr<double>() == 0) return;
  settle_adopted();
  settle_trained();
}

void DistributedDataParallel::settle_adopted() {
  const Tensors adopted = std::exchange(adopted_, {});
  std::string own;
  for (const at::Tensor& tensor : adopted) own += describe_layout(tensor) + '\n';
  std::vector<std::istringstream> all;
  for (const std::string& list : ranks().gather(own)) all.emplace_back(list);
  Tensors alike;
  for (const at::Tensor& tensor : adopted) {
    const auto has_it = [&](std::istringstream& list) {
      std::string layout;
      return std::getline(list, layout) && layout == describe_layout(tensor);
    };
    if (std::ranges::count_if(all, has_it) == std::ssize(all)) {
      shared_.push_back(tensor);
      alike.push_back(tensor.variable_data());  // A forward pass may have saved its version.
      continue;
    }
    local_.push_back(tensor);
    detail::log(
        LogLevel::Warning,
        c10::str("DistributedDataParallel: the optimizer holds a tensor ", describe_layout(tensor),
                 " that not all ranks have, so it is not averaged"));
  }
  Tensors before;
  for (const at::Tensor& tensor : alike) before.push_back(tensor.clone());
  broadcast(alike);
  if (!std::ranges::equal(alike, before, &at::Tensor::equal)) {
    detail::log(
        LogLevel::Warning,
        "DistributedDataParallel: a tensor that only the optimizer holds now has rank 0's "
        "values, and is averaged. If it is meant to be each rank's own, pass it to exclude");
  }
}

void DistributedDataParallel::settle_trained() {
  trained_ = trained_flags(shared_);
  const std::vector<std::string> all = ranks().gather(trained_ + (local_.empty() ? "" : "+"));
  any_local_ =
      std::ranges::any_of(all, [](const std::string& flags) { return flags.ends_with('+'); });
  Tensors trained;
  for (size_t i = 0; i < shared_.size(); ++i) {
    if (std::ranges::any_of(all, [&](const std::string& flags) { return flags[i] == '1'; }))
      trained.push_back(shared_[i]);
  }
  if (reducer_ && reducer_->covers_exactly(trained)) return;
  reducer_.reset();
  if (trained.empty()) return;
  const Unfrozen unfrozen(trained);
  const at::AutoGradMode with_graph(true);
  const std::vector<bool> sparse = with_sparse_gradients(trained, module_);
  TORCH_CHECK(
      std::ranges::count(sparse, true) == 0 ||
          group_.native()->getBackend(trained[0].device().type())->getBackendName() != "nccl",
      "DistributedDataParallel: NCCL cannot average sparse gradients; make the embedding "
      "dense, or set ProcessGroupOptions::nccl to false");
  std::list<LayoutHook> hooks;  // They must come before the reducer's own.
  for (size_t i = 0; i < trained.size(); ++i) {
    if (trained[i].dim() == 2) hooks.emplace_back(trained[i], sparse[i]);
  }
  // Gradients that are views of the buckets would make Optimizer::zero_grad throw.
  reducer_ = Reducer::make(trained, buckets_for(trained, sparse, options_.bucket_bytes),
                           group_.connection_->group, sparse, options_.bucket_bytes,
                           /*find_unused_parameters=*/true, /*gradient_as_bucket_view=*/false,
                           std::unordered_map<size_t, std::string>(),
                           int64_t{c10d::kDefaultFirstBucketBytes},
                           /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false);
  reducer_->layout_hooks = std::make_shared<std::list<LayoutHook>>(std::move(hooks));
}

DistributedDataParallel::~DistributedDataParallel() = default;

void DistributedDataParallel::backward(const at::Tensor& loss) {
  if (loss.defined()) detail::check_loss(loss);
  agree();
  if (reducer_) {
    group_.connection_->exchange("averaging the gradients", [&] { reducer_->backward(loss); });
  } else if (loss.defined()) {
    detail::backward(loss);
  }
}

void DistributedDataParallel::broadcast_buffers() {
  broadcast(detail::without_repeats(module_.buffers()));
}

void DistributedDataParallel::broadcast(Tensors tensors) {
  if (group_.world_size() == 1) return;
  std::erase_if(tensors,
                [](const at::Tensor& t) { return t.layout() != at::kStrided || t.numel() == 0; });
  if (tensors.empty()) return;
  const at::NoGradGuard no_grad;
  group_.connection_->exchange("sending the weights", [&] {
    c10d::broadcast_coalesced(group_.connection_->group, tensors, size_t{256} << 20);
  });
}

}  // namespace hearth
