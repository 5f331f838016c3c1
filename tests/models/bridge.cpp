// Lets Python drive a `CausalLM`, beside transformers and PEFT in one process. It is not installed.
#include <hearth/models.hpp>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "models/lm/source.hpp"

namespace {

using at::Tensor;
using hearth::models::CausalLM;
using Ids = std::vector<int64_t>;
using OptionalTensor = std::optional<Tensor>;

struct BridgedModel : torch::CustomClassHolder {
  explicit BridgedModel(CausalLM held) : model(std::move(held)) {}
  CausalLM model;
};

using Self = c10::intrusive_ptr<BridgedModel>;

Self load(const std::string& folder, std::optional<at::ScalarType> dtype,
          const std::string& device) {
  return c10::make_intrusive<BridgedModel>(
      hearth::models::load_pretrained(folder, {dtype, c10::Device(device)}));
}

c10::Dict<std::string, Tensor> parameters(const Self& self) {
  c10::Dict<std::string, Tensor> all;
  for (const auto& item : self->model->named_parameters()) all.insert(item.key(), item.value());
  return all;
}

Tensor loss(const Self& self, const Tensor& ids, const Tensor& targets,
            const OptionalTensor& documents, int64_t reduction) {
  return self->model->loss(
      ids, targets, {static_cast<hearth::LossReduction>(reduction), documents.value_or(Tensor())});
}

/// The logits after each piece, all through one cache.
std::vector<Tensor> cached_logits(const Self& self, const std::vector<Tensor>& pieces) {
  std::vector<hearth::nn::KVCache> cache = self->model->make_cache();
  std::vector<Tensor> logits;
  for (const Tensor& ids : pieces) logits.push_back(self->model->forward_cached(ids, cache));
  return logits;
}

Ids generate(const Self& self, const Ids& prompt, int64_t max_new_tokens, double temperature,
             int64_t top_k, double top_p, std::optional<int64_t> seed,
             const std::optional<Ids>& stop_ids) {
  return hearth::models::generate(self->model, prompt,
                                  {max_new_tokens, temperature, top_k, top_p, seed, stop_ids});
}

}  // namespace

TORCH_LIBRARY(hearth_models_bridge, m) {
  m.class_<BridgedModel>("CausalLM")
      .def(torch::init([](const std::string& folder, std::optional<at::ScalarType> dtype,
                          const std::string& device) { return load(folder, dtype, device); }))
      .def("parameters", &parameters)
      .def("train", [](const Self& self, bool on) { self->model->train(on); })
      .def("set_checkpointing",
           [](const Self& self, bool on) { self->model->set_checkpointing(on); })
      .def("set_ffn_recompute",
           [](const Self& self, bool on) { self->model->set_ffn_recompute(on); })
      .def("logits", [](const Self& self, const Tensor& ids) { return self->model(ids); })
      .def("loss", &loss)
      .def("cached_logits", &cached_logits)
      .def("generate", &generate)
      .def("add_lora",
           [](const Self& self, int64_t rank, double alpha, double dropout,
              const std::vector<std::string>& targets) {
             self->model->add_lora({rank, alpha, dropout, targets});
           })
      .def("merge_lora", [](const Self& self) { self->model->merge_lora(); })
      .def("load_lora",
           [](const Self& self, const std::string& folder) { load_lora(self->model, folder); })
      .def("save_lora",
           [](const Self& self, const std::string& folder) { save_lora(self->model, folder); })
      .def("save",
           [](const Self& self, const std::string& folder, at::ScalarType dtype,
              int64_t max_shard_bytes) {
             save_pretrained(self->model, folder, {dtype, max_shard_bytes});
           })
      // It then saves as a model that was made from a config does.
      .def("forget_source",
           [](const Self& self) { hearth::detail::ModelAccess::source(self->model) = {}; });
}
