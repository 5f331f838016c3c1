// Its agreement with transformers and PEFT is in this folder's Python tests.
#include <hearth/models.hpp>
#include <hearth/train/fused_adam.hpp>
#include <hearth/train/training_state.hpp>

#include "support/common.hpp"

namespace hearth::testing {
namespace {

using models::CausalLM;

models::CausalLMConfig small_config() {
  return {.vocab_size = 50,
          .embed_dim = 16,
          .hidden_dim = 24,
          .layers = 2,
          .heads = 2,
          .attention_dropout = 0.1,
          .tied_head = true};
}

CausalLM with_adapters(uint64_t seed) {
  at::manual_seed(seed);
  CausalLM model(small_config());
  model->add_lora({.rank = 2, .dropout = 0.1});
  for (const Tensor& adapter : model->trainable_parameters()) adapter.detach().normal_(0, 0.1);
  return model;
}

TEST(CausalLM, ACloneHasItsOwnAdaptersAndFrozenWeights) {
  CausalLM model = with_adapters(0);
  model->eval();
  CausalLM copy(std::dynamic_pointer_cast<models::CausalLMImpl>(model->clone()));
  const Tensor ids = at::randint(50, {2, 9}, at::kLong);
  const Tensor expected = model(ids);
  EXPECT_TRUE(close(copy(ids), expected, 0));
  EXPECT_EQ(copy->trainable_parameters().size(), 28);
  copy->loss(ids, ids).backward();
  for (const Tensor& adapter : copy->trainable_parameters()) EXPECT_TRUE(adapter.grad().defined());
  copy->merge_lora();
  EXPECT_TRUE(close(copy(ids), expected));
  EXPECT_TRUE(close(model(ids), expected, 0));
}

TEST(CausalLM, ALoRARunResumesExactly) {
  const TempFolder folder;
  const Tensor ids = at::arange(18).view({2, 9});
  HardwareManager hardware({.device = "cpu", .precision = Precision::FP32});
  std::vector<Tensor> last_losses;
  for (const uint64_t seed : {0, 1}) {
    CausalLM model = with_adapters(seed);
    model->set_checkpointing(true);
    FusedAdamW optimizer(model->trainable_parameters(), 1e-2);
    TrainStep step(hardware, *model, optimizer);
    TrainingState state(step);
    const auto train = [&] { return step([&] { return model->loss(ids, ids); }).loss; };
    if (!state.resume(folder.path() / "run")) {
      train();
      state.save(folder.path() / "run");
    }
    train();
    last_losses.push_back(train());
  }
  EXPECT_TRUE(close(last_losses[1], last_losses[0], 0));
}

TEST(CausalLM, SavesWhatItsFamilyCanHold) {
  const TempFolder folder;
  models::CausalLMConfig config = small_config();
  config.qkv_bias = true;
  config.windows = {4, std::nullopt};
  config.eos_ids = {1, 7};
  EXPECT_ERROR(save_pretrained(CausalLM(config), folder.path()),
               "LlamaForCausalLM cannot have this model's value of qkv_bias");
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
  config.family = models::Family::Qwen2;
  const CausalLM model(config);
  save_pretrained(model, folder.path());
  EXPECT_TRUE(models::load_pretrained(folder.path())->config() == model->config());
  EXPECT_ERROR(check_can_save_pretrained(model, folder.path() / "config.json"), "cannot write");
}

TEST(CausalLM, RefusesASaveThatWouldReadBackAsAnotherModel) {
  const TempFolder folder;
  CausalLM model(small_config());
  model->norm_weight.detach().fill_(1e5);
  EXPECT_ERROR(save_pretrained(model, folder.path(), {.dtype = at::kHalf}),
               "model.norm.weight has values beyond the range of float16");
  model->head = model->head.detach().clone();
  EXPECT_ERROR(save_pretrained(model, folder.path()), "head was replaced or resized");
  model->embedding.set_data(at::zeros({54, 16}));
  EXPECT_ERROR(save_pretrained(model, folder.path()), "embedding was replaced or resized");
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

TEST(CausalLM, NamesATokenOutsideItsVocabulary) {
  CausalLM model(small_config());
  EXPECT_ERROR(model(torch::tensor({{1, 50}})), "the token id 50 is outside");
  EXPECT_ERROR(models::generate(model, {3, -1}), "the token id -1 is outside");
  EXPECT_ERROR(model(torch::tensor({1, 2})), "expected int64 [batch, length]");
}

TEST(Generate, StreamsStopsAndRepeatsWithASeed) {
  CausalLM model = with_adapters(0);
  models::GenerateOptions options{.max_new_tokens = 12, .temperature = 1, .seed = 5};
  const std::vector<int64_t> whole = generate(model, {1, 2}, options);
  EXPECT_EQ(whole.size(), 12);
  EXPECT_TRUE(model->is_training());

  std::vector<int64_t> streamed;
  options.on_token = [&](int64_t id) {
    streamed.push_back(id);
    return streamed.size() < 5;
  };
  const std::vector<int64_t> stopped = generate(model, {1, 2}, options);
  EXPECT_EQ(stopped, streamed);
  EXPECT_EQ(stopped, std::vector(whole.begin(), whole.begin() + 5));
  EXPECT_NE(generate(model, {1, 2}, {.max_new_tokens = 12, .temperature = 1, .seed = 6}), whole);

  // Nothing that generation made and kept stands in the way of training.
  model->loss(torch::tensor({{1, 2}}), torch::tensor({{2, 3}})).backward();
  EXPECT_ERROR(models::generate(model, {}), "the prompt is empty");
  EXPECT_ERROR(generate(model, {1}, {.top_p = 0}), "top_p is 0");
}

}  // namespace
}  // namespace hearth::testing
