#include <hearth/distributed/ddp.hpp>
#include <hearth/runtime/detail/gradients.hpp>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/distributed/c10d/reducer.hpp>
#include <torch/nn/modules/embedding.h>

#include <unordered_set>

#include "distributed/connection.hpp"

namespace hearth {
namespace {

using Tensors = std::vector<at::Tensor>;

/// Depends on every parameter, and gives none a gradient. So each one's hook runs in every
/// backward, whatever the loss used, and the buckets of all ranks fill.
struct ReachAll : torch::autograd::Function<ReachAll> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList parameters) {
    context->saved_data["count"] = std::ssize(parameters);
    return at::zeros({});
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& /*grads*/) {
    return Tensors(context->saved_data["count"].toInt());
  }
};

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

Tensors without_repeats(Tensors tensors) {
  std::unordered_set<const void*> seen;
  std::erase_if(tensors,
                [&](const at::Tensor& t) { return !seen.insert(t.unsafeGetTensorImpl()).second; });
  return tensors;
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
  std::vector<bool> flags;
  for (const at::Tensor& p : parameters) flags.push_back(sparse.contains(p.unsafeGetTensorImpl()));
  return flags;
}

/// Gloo aborts the process on tensors of different sizes, so the ranks first compare descriptions.
void check_alike(detail::Ranks& ranks, const torch::nn::Module& module, int64_t bucket_bytes) {
  std::ostringstream own;
  own << "buckets of " << bucket_bytes << " bytes\n";
  for (const auto& named : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : named) {
      own << item.key() << ' ' << item->sizes() << ' ' << item->dtype() << " on "
          << item->device().type() << (item->requires_grad() ? "" : ", not trained")
          << (item->layout() != at::kStrided || item->is_contiguous() ? "\n" : ", not row-major\n");
    }
  }
  own << "nothing more\n";
  const std::vector<std::string> all = ranks.gather(own.str());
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

  void backward(const at::Tensor& loss) {
    for (const at::Tensor& parameter : params_) {
      TORCH_CHECK(parameter.requires_grad(),
                  "DistributedDataParallel: a parameter was frozen later; make a new wrapper");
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
  }
};

DistributedDataParallel::DistributedDataParallel(ProcessGroup& group, torch::nn::Module& module,
                                                 const DistributedDataParallelOptions& options)
    : group_(group), module_(module) {
  TORCH_CHECK(options.bucket_bytes > 0, "DistributedDataParallel: bucket_bytes must be above 0");
  if (group.world_size() == 1) return;
  check_alike(group, module, options.bucket_bytes);
  Tensors trained = without_repeats(module.parameters());
  broadcast(trained);
  broadcast_buffers();
  std::erase_if(trained, [](const at::Tensor& parameter) { return !parameter.requires_grad(); });
  TORCH_CHECK(!trained.empty(), "DistributedDataParallel: the module has no parameter to train");
  const std::vector<bool> sparse = with_sparse_gradients(trained, module);
  TORCH_CHECK(
      std::ranges::count(sparse, true) == 0 ||
          group.native()->getBackend(trained[0].device().type())->getBackendName() != "nccl",
      "DistributedDataParallel: NCCL cannot average sparse gradients; make the embedding "
      "dense, or set ProcessGroupOptions::nccl to false");
  // Gradients that are views of the buckets would make Optimizer::zero_grad throw.
  reducer_ = Reducer::make(trained, buckets_for(trained, sparse, options.bucket_bytes),
                           group.connection_->group, sparse, options.bucket_bytes,
                           /*find_unused_parameters=*/true, /*gradient_as_bucket_view=*/false,
                           std::unordered_map<size_t, std::string>(),
                           int64_t{c10d::kDefaultFirstBucketBytes},
                           /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false);
}

DistributedDataParallel::~DistributedDataParallel() = default;

void DistributedDataParallel::backward(const at::Tensor& loss) {
  if (loss.defined()) detail::check_loss(loss);
  if (reducer_) {
    group_.connection_->exchange("averaging the gradients", [&] { reducer_->backward(loss); });
  } else if (loss.defined()) {
    detail::backward(loss);
  }
}

void DistributedDataParallel::broadcast_buffers() { broadcast(without_repeats(module_.buffers())); }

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
