#include <hearth/nn/fused_ffn.hpp>
#include <hearth/nn/gat_conv.hpp>
#include <hearth/nn/sparse_attention.hpp>

#include "cli/workloads/workload.hpp"

namespace hearth::workloads {
namespace {

/// Trains a layer to give back its input, which is made once for each batch size.
class LayerWorkload : public Workload {
 public:
  LayerWorkload(int64_t rows, c10::Device device) : rows_(rows), device_(device) {}

  at::Tensor loss(int64_t batch) override {
    if (!input_.defined() || input_.size(0) != batch) {
      input_.reset();
      prepare(batch);
      input_ = at::randn({batch, rows_, kWidth}, device_);
    }
    return at::mse_loss(apply_layer(input_).to(at::kFloat), input_);
  }

 protected:
  static constexpr int64_t kWidth = 128;

  virtual void prepare(int64_t /*batch*/) {}
  virtual at::Tensor apply_layer(const at::Tensor& x) = 0;

  int64_t rows_;
  c10::Device device_;

 private:
  at::Tensor input_;
};

/// A sample is 1,024 nodes, with 16 edges each from anywhere in the batch.
class Gat final : public LayerWorkload {
 public:
  explicit Gat(c10::Device device) : LayerWorkload(1024, device) {}

 private:
  void prepare(int64_t batch) override {
    const int64_t nodes = batch * rows_;
    graph_.emplace(at::randint(nodes, {2, 16 * nodes}, at::device(device_).dtype(at::kLong)),
                   nodes);
  }
  at::Tensor apply_layer(const at::Tensor& x) override {
    return layer_(x.flatten(0, 1), *graph_).view_as(x);
  }

  nn::GATConv layer_ =
      register_module("gat", nn::GATConv(nn::GATConvOptions(kWidth, kWidth / 8).heads(8)));
  std::optional<Graph> graph_;
};

/// A sample is 2,048 tokens, with a causal window of 256.
class Attention final : public LayerWorkload {
 public:
  explicit Attention(c10::Device device) : LayerWorkload(2048, device) {}

 private:
  at::Tensor apply_layer(const at::Tensor& x) override { return layer_(x, mask_); }

  nn::SparseAttention layer_ = register_module("attention", nn::SparseAttention(kWidth, 2));
  AttentionMask mask_ = AttentionMask::window(255, 0);
};

/// A sample is 512 tokens.
class Ffn final : public LayerWorkload {
 public:
  explicit Ffn(c10::Device device) : LayerWorkload(512, device) {}

 private:
  at::Tensor apply_layer(const at::Tensor& x) override { return layer_(x); }

  nn::FusedFFN layer_ = register_module("ffn", nn::FusedFFN(kWidth, 3 * kWidth));
};

}  // namespace

std::shared_ptr<Workload> kernel_workload(const std::string& name, c10::Device device) {
  if (name == "gat") return std::make_shared<Gat>(device);
  if (name == "attention") return std::make_shared<Attention>(device);
  return std::make_shared<Ffn>(device);
}

}  // namespace hearth::workloads
