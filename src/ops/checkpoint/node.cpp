// Gradient checkpointing as one autograd node.
//
// Forward runs the call, which builds its autograd graph as usual. The edges that leave that graph,
// its exits, show all that the call depends on. One `CheckpointBackward` with those edges replaces
// the graph, which frees the activations. Backward runs the call again, points the new graph's
// exits at a `Sink`, and collects the gradients that arrive there. So nothing outside the call runs
// twice, hooks included.
#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_map>
#include <unordered_set>

#include "ops/checkpoint/replay.hpp"
#include "ops/random_state.hpp"

namespace hearth::detail {
namespace {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using torch::autograd::impl::gradient_edge;

/// LibTorch 2.10 holds nodes in a shared_ptr, and 2.14 in an intrusive_ptr.
template <class T, class... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>(std::forward<Args>(args)...);
  } else {
    return std::make_shared<T>(std::forward<Args>(args)...);
  }
}

/// The nodes that this thread makes from now on.
class NewNodes {
 public:
  [[nodiscard]] bool contains(const Node* node) const {
    return node != nullptr && node->thread_id() == thread_ && node->sequence_nr() >= first_ &&
           node->sequence_nr() < at::sequence_number::peek();  // A leaf's number is the largest.
  }

  /// The edges that lead from these nodes to any others, as far as `roots` reach them.
  [[nodiscard]] std::vector<Edge*> exits(const edge_list& roots) const {
    std::vector<Edge*> found;
    std::vector<Node*> to_visit;
    std::unordered_set<Node*> seen;
    const auto reach = [&](Node* node) {
      if (seen.insert(node).second) to_visit.push_back(node);
    };
    for (const Edge& root : roots) reach(root.function.get());
    while (!to_visit.empty()) {
      Node* node = to_visit.back();
      to_visit.pop_back();
      for (Edge& edge : node->next_edges()) {
        if (contains(edge.function.get())) {
          reach(edge.function.get());
        } else if (edge.is_valid()) {
          found.push_back(&edge);
        }
      }
    }
    return found;
  }

 private:
  uint64_t thread_ = at::RecordFunction::currentThreadId();
  uint64_t first_ = at::sequence_number::peek();
};

/// Tensors that must not change before backward.
class Versions {
 public:
  void add(const at::Tensor& tensor) {
    if (!tensor.is_inference()) entries_.emplace_back(tensor, tensor._version());
  }

  void check() const {
    for (const auto& [tensor, version] : entries_) {
      TORCH_CHECK(tensor._version() == version, "checkpoint: an input or weight of shape ",
                  tensor.sizes(), " was changed in place, so the call cannot be repeated");
    }
  }

 private:
  std::vector<std::pair<at::Tensor, int64_t>> entries_;
};

/// What backward needs to repeat a call.
struct Call {
  Conditions conditions;
  Versions versions = {};
  std::vector<WeakStorage> written = {};  ///< Buffers that the call may write to.
  std::function<Tensors()> rerun = {};
  /// For each gradient that the node receives, the index of its tensor in the call's result.
  std::vector<size_t> differentiable = {};
  /// Each exit's place among the node's edges, which an enclosing checkpoint may have redirected.
  std::unordered_map<Edge, uint32_t> exits = {};
};

/// A node that does nothing, at which the engine stops and hands back the gradients.
struct Sink final : Node {
  /// Adds an input that checks and converts gradients as the edge's end would.
  void stand_in_for(const Edge& edge) {
    const auto& end = edge.function->input_metadata(edge.input_nr);
    add_input_metadata(end.options(), end.shape_as_dim_vector(), end.is_tensor_subclass(),
                       end.is_nested_tensor(), end.grad_dtype());
  }

  Tensors apply(Tensors&& /*grads*/) override { return {}; }
};

class CheckpointBackward final : public Node {
 public:
  CheckpointBackward(Call call, edge_list exits) : Node(std::move(exits)), call_(std::move(call)) {}

  [[nodiscard]] std::string name() const override { return "hearth::CheckpointBackward"; }
  void release_variables() override { call_.reset(); }

 private:
  Tensors apply(Tensors&& grads) override {
    TORCH_CHECK(call_, "checkpoint: a second backward needs retain_graph in the first");
    call_->versions.check();
    const NewNodes made;
    edge_list roots;
    Tensors root_grads;
    {
      const Tensors outputs = replay(call_->rerun, call_->conditions, call_->written);
      for (size_t i = 0; i < grads.size(); ++i) {
        const size_t place = call_->differentiable[i];
        check_repeated(place < outputs.size() && made.contains(outputs[place].grad_fn().get()));
        if (!grads[i].defined()) continue;
        roots.push_back(gradient_edge(outputs[place]));
        root_grads.push_back(std::move(grads[i]));
      }
    }
    return differentiate(roots, root_grads, made.exits(roots));
  }

  Tensors differentiate(const edge_list& roots, const Tensors& grads,
                        const std::vector<Edge*>& exits) {
    const auto sink = make_node<Sink>();
    edge_list wanted;
    for (uint32_t i = 0; i < num_outputs(); ++i) {
      sink->stand_in_for(next_edge(i));
      if (task_should_compute_output(i)) wanted.emplace_back(sink, i);
    }
    Tensors result(num_outputs());
    if (roots.empty() || wanted.empty()) return result;

    // The true edges come back afterwards, since a second derivative runs along them.
    edge_list originals;
    const auto restore = c10::make_scope_exit([&] {
      for (size_t i = 0; i < originals.size(); ++i) *exits[i] = originals[i];
    });
    for (Edge* exit : exits) {
      const auto place = call_->exits.find(*exit);
      check_repeated(place != call_->exits.end());
      originals.push_back(std::exchange(*exit, Edge(sink, place->second)));
    }
    const bool create_graph = c10::GradMode::is_enabled();
    Tensors found = torch::autograd::Engine::get_default_engine().execute(
        roots, grads, /*keep_graph=*/create_graph, create_graph, /*accumulate_grad=*/false, wanted);
    for (size_t i = 0; i < wanted.size(); ++i) result[wanted[i].input_nr] = std::move(found[i]);
    return result;
  }

  static void check_repeated(bool same) {
    TORCH_CHECK(same,
                "checkpoint: in backward the function used or returned other tensors than in "
                "forward; it must compute the same both times");
  }

  std::optional<Call> call_;
};

std::vector<c10::Device> devices_for(const Tensors& inputs) {
  std::vector<c10::Device> devices = devices_in_use();
  for (const at::Tensor& input : inputs) {
    if (has_streams(input.device()) &&
        std::ranges::find(devices, input.device()) == devices.end()) {
      devices.push_back(input.device());
    }
  }
  for (const c10::Device device : devices) {
    TORCH_CHECK(!is_capturing(device),
                "checkpoint: its random state cannot be replayed within a graph");
  }
  return devices;
}

}  // namespace

struct Recording::State {
  Call call;
  bool cached_casts = at::autocast::is_autocast_cache_enabled();
  NewNodes made = {};
  std::unique_ptr<WriteWatch> watch = {};
};

Recording::Recording(Tensors inputs, const std::optional<Tensors>& buffers)
    : state_(std::make_unique<State>(State{{Conditions(devices_for(inputs))}})) {
  Call& call = state_->call;
  for (const at::Tensor& input : std::exchange(inputs, {})) call.versions.add(input);
  for (const at::Tensor& buffer : buffers.value_or(Tensors())) {
    if (buffer.has_storage()) call.written.push_back(buffer.storage().getWeakStorageImpl());
  }
  if (!buffers) state_->watch = std::make_unique<WriteWatch>(call.written);
  call.conditions.cache_casts = false;
  // Setting a generator also reseeds cuDNN's RNN dropout, so forward must do it as backward will.
  call.conditions.apply();
}

Recording::~Recording() { at::autocast::set_autocast_cache_enabled(state_->cached_casts); }

void Recording::finish(const std::vector<at::Tensor*>& outputs, std::function<Tensors()> again) {
  state_->watch.reset();
  Call& call = state_->call;
  TORCH_CHECK(
      !outputs.empty(),
      "checkpoint: the result holds no tensor; return a tensor, or a tuple or vector of them");
  call.versions.check();
  call.rerun = std::move(again);
  edge_list roots;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!state_->made.contains(outputs[i]->grad_fn().get())) continue;
    call.differentiable.push_back(i);
    roots.push_back(gradient_edge(*outputs[i]));
  }
  if (roots.empty()) return;

  edge_list exits;
  for (const Edge* exit : state_->made.exits(roots)) {
    if (!call.exits.try_emplace(*exit, exits.size()).second) continue;
    exits.push_back(*exit);
    if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(exit->function.get())) {
      call.versions.add(leaf->variable);
    }
  }
  const std::vector<size_t> differentiable = call.differentiable;
  const auto node = make_node<CheckpointBackward>(std::move(call), std::move(exits));
  for (const size_t place : differentiable) {
    at::Tensor& output = *outputs[place];
    output = output.detach();
    torch::autograd::create_gradient_edge(output, node);
  }
}

}  // namespace hearth::detail
