#include "train/optimizer_fields.hpp"

#include <c10/util/overloaded.h>
#include <hearth/train/fused_adam.hpp>
#include <torch/optim/adagrad.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <variant>

#include "train/adam_state.hpp"
#include "train/tensor_bytes.hpp"

namespace hearth::detail {
namespace {

namespace optim = torch::optim;

/// The longest list of tensors that a file may ask for.
constexpr int64_t kLongestList = int64_t{1} << 24;

/// A count that is kept in a float32 tensor, and stored as an integer.
struct CountInTensor {
  at::Tensor* tensor;
};

using Field = std::variant<double*, int64_t*, bool*, std::optional<int64_t>*,
                           std::optional<std::string>*, CountInTensor, at::Tensor*,
                           std::deque<at::Tensor>*, std::optional<std::vector<at::Tensor>>*>;
using Fields = std::map<std::string, Field>;

template <class Options>
Fields adam_options(Options& o) {
  return {{"lr", &o.lr()},   {"beta1", &get<0>(o.betas())},       {"beta2", &get<1>(o.betas())},
          {"eps", &o.eps()}, {"weight_decay", &o.weight_decay()}, {"amsgrad", &o.amsgrad()}};
}

Fields fields_of(optim::OptimizerOptions& options) {
  if (auto* o = dynamic_cast<optim::AdamOptions*>(&options)) return adam_options(*o);
  if (auto* o = dynamic_cast<optim::AdamWOptions*>(&options)) return adam_options(*o);
  if (auto* o = dynamic_cast<optim::SGDOptions*>(&options)) {
    return {{"lr", &o->lr()},
            {"momentum", &o->momentum()},
            {"dampening", &o->dampening()},
            {"weight_decay", &o->weight_decay()},
            {"nesterov", &o->nesterov()}};
  }
  if (auto* o = dynamic_cast<optim::RMSpropOptions*>(&options)) {
    return {{"lr", &o->lr()},
            {"alpha", &o->alpha()},
            {"eps", &o->eps()},
            {"weight_decay", &o->weight_decay()},
            {"momentum", &o->momentum()},
            {"centered", &o->centered()}};
  }
  if (auto* o = dynamic_cast<optim::AdagradOptions*>(&options)) {
    return {{"lr", &o->lr()},
            {"lr_decay", &o->lr_decay()},
            {"weight_decay", &o->weight_decay()},
            {"initial_accumulator_value", &o->initial_accumulator_value()},
            {"eps", &o->eps()}};
  }
  if (auto* o = dynamic_cast<optim::LBFGSOptions*>(&options)) {
    return {{"lr", &o->lr()},
            {"max_iter", &o->max_iter()},
            {"max_eval", &o->max_eval()},
            {"tolerance_grad", &o->tolerance_grad()},
            {"tolerance_change", &o->tolerance_change()},
            {"history_size", &o->history_size()},
            {"line_search_fn", &o->line_search_fn()}};
  }
  return {};
}

template <class State>
Fields adam_state(State& s) {
  return {{"step", &s.step()},
          {"exp_avg", &s.exp_avg()},
          {"exp_avg_sq", &s.exp_avg_sq()},
          {"max_exp_avg_sq", &s.max_exp_avg_sq()}};
}

Fields fields_of(optim::OptimizerParamState& state) {
  if (auto* s = dynamic_cast<Moments*>(&state)) {
    Fields fields{{"step", CountInTensor{&s->step}}, {Moments::kMasterKey, &s->master}};
    for (size_t i = 0; i < Moments::kKeys.size(); ++i)
      fields.emplace(Moments::kKeys.at(i), &s->averages.at(i));
    return fields;
  }
  if (auto* s = dynamic_cast<optim::AdamParamState*>(&state)) return adam_state(*s);
  if (auto* s = dynamic_cast<optim::AdamWParamState*>(&state)) return adam_state(*s);
  if (auto* s = dynamic_cast<optim::SGDParamState*>(&state))
    return {{"momentum_buffer", &s->momentum_buffer()}};
  if (auto* s = dynamic_cast<optim::RMSpropParamState*>(&state)) {
    return {{"step", &s->step()},
            {"square_avg", &s->square_avg()},
            {"momentum_buffer", &s->momentum_buffer()},
            {"grad_avg", &s->grad_avg()}};
  }
  if (auto* s = dynamic_cast<optim::AdagradParamState*>(&state))
    return {{"step", &s->step()}, {"sum", &s->sum()}};
  if (auto* s = dynamic_cast<optim::LBFGSParamState*>(&state)) {
    return {{"func_evals", &s->func_evals()},
            {"n_iter", &s->n_iter()},
            {"t", &s->t()},
            {"prev_loss", &s->prev_loss()},
            {"d", &s->d()},
            {"H_diag", &s->H_diag()},
            {"prev_flat_grad", &s->prev_flat_grad()},
            {"old_dirs", &s->old_dirs()},
            {"old_stps", &s->old_stps()},
            {"ro", &s->ro()},
            {"al", &s->al()}};
  }
  return {};
}

/// An undefined tensor and an empty optional are left out.
void write_field(const std::string& key, const Field& field, TensorMap& out) {
  const auto write_list = [&](auto& list) {
    out[key + ".size"] = at::scalar_tensor(std::ssize(list), at::kLong);
    for (size_t i = 0; i < list.size(); ++i) write_field(c10::str(key, '.', i), &list[i], out);
  };
  std::visit(c10::overloaded(
                 [&](double* value) { out[key] = at::scalar_tensor(*value, at::kDouble); },
                 [&](int64_t* value) { out[key] = at::scalar_tensor(*value, at::kLong); },
                 [&](bool* value) { out[key] = at::scalar_tensor(*value, at::kBool); },
                 [&](std::optional<int64_t>* value) {
                   if (*value) out[key] = at::scalar_tensor(**value, at::kLong);
                 },
                 [&](std::optional<std::string>* text) {
                   if (*text) out[key] = tensor_of(**text);
                 },
                 [&](CountInTensor count) { out[key] = count.tensor->to(at::kCPU, at::kLong); },
                 [&](at::Tensor* tensor) {
                   if (tensor->defined()) out[key] = *tensor;
                 },
                 [&](std::deque<at::Tensor>* list) { write_list(*list); },
                 [&](std::optional<std::vector<at::Tensor>>* list) {
                   if (*list) write_list(**list);
                 }),
             field);
}

void read_field(const std::string& key, const Field& field, const StoredMap& saved,
                const PlaceTensor& place) {
  const auto read_list = [&](auto& list) {
    const auto size = read_named(saved, key + ".size").item<int64_t>();
    TORCH_CHECK(size >= 0 && size <= kLongestList, key, " has the length ", size);
    list.resize(size);
    for (int64_t i = 0; i < size; ++i) read_field(c10::str(key, '.', i), &list[i], saved, place);
  };
  const auto read = [&] { return read_named(saved, key); };
  const bool present = saved.contains(key);
  std::visit(c10::overloaded([&](double* value) { *value = read().item<double>(); },
                             [&](int64_t* value) { *value = read().item<int64_t>(); },
                             [&](bool* value) { *value = read().item<bool>(); },
                             [&](std::optional<int64_t>* value) {
                               value->reset();
                               if (present) *value = read().item<int64_t>();
                             },
                             [&](std::optional<std::string>* text) {
                               text->reset();
                               if (present) *text = bytes_of(read());
                             },
                             [&](CountInTensor count) {
                               *count.tensor = at::scalar_tensor(read().item(), at::kFloat);
                             },
                             [&](at::Tensor* tensor) {
                               if (present) *tensor = place(key, saved.at(key));
                             },
                             [&](std::deque<at::Tensor>* list) { read_list(*list); },
                             [&](std::optional<std::vector<at::Tensor>>* list) {
                               if (saved.contains(key + ".size")) read_list(list->emplace());
                             }),
             field);
}

TensorMap write_fields(const Fields& fields) {
  TensorMap tensors;
  for (const auto& [key, field] : fields) write_field(key, field, tensors);
  return tensors;
}

template <class Optimizer, class State, class Base = Optimizer>
OptimizerKind make_kind(std::string_view name, std::string_view family) {
  return {
      name, family, typeid(Optimizer),
      [](const optim::Optimizer& any) { return dynamic_cast<const Base*>(&any) != nullptr; },
      []() -> std::unique_ptr<optim::OptimizerParamState> { return std::make_unique<State>(); }};
}

template <class Predicate>
const OptimizerKind* find_kind(const Predicate& matches) {
  static const std::array kinds{
      make_kind<optim::SGD, optim::SGDParamState>("SGD", "SGD"),
      make_kind<optim::Adam, optim::AdamParamState>("Adam", "Adam"),
      make_kind<optim::AdamW, optim::AdamWParamState>("AdamW", "Adam"),
      make_kind<FusedAdam, Moments, FusedAdamBase<optim::AdamOptions>>("FusedAdam", "Adam"),
      make_kind<FusedAdamW, Moments, FusedAdamBase<optim::AdamWOptions>>("FusedAdamW", "Adam"),
      make_kind<optim::RMSprop, optim::RMSpropParamState>("RMSprop", "RMSprop"),
      make_kind<optim::Adagrad, optim::AdagradParamState>("Adagrad", "Adagrad"),
      make_kind<optim::LBFGS, optim::LBFGSParamState>("LBFGS", "LBFGS")};
  const auto found = std::ranges::find_if(kinds, matches);
  return found != kinds.end() ? &*found : nullptr;
}

}  // namespace

const OptimizerKind* kind_of(const optim::Optimizer& optimizer) {
  return find_kind([&](const OptimizerKind& kind) { return kind.includes(optimizer); });
}

const OptimizerKind* kind_named(std::string_view name) {
  return find_kind([&](const OptimizerKind& kind) { return kind.name == name; });
}

bool is_plain(const optim::Optimizer& optimizer) {
  const OptimizerKind* kind = kind_of(optimizer);
  // By name, since a class that is defined in a header has a `type_info` in each library.
  return kind != nullptr && std::string_view(kind->type.name()) == typeid(optimizer).name();
}

std::string class_name(const optim::Optimizer& optimizer) {
  return is_plain(optimizer) ? std::string(kind_of(optimizer)->name)
                             : c10::demangle(typeid(optimizer).name());
}

TensorMap tensors_of(optim::OptimizerOptions& options) { return write_fields(fields_of(options)); }
TensorMap tensors_of(optim::OptimizerParamState& state) { return write_fields(fields_of(state)); }

RunSettings settings_of(optim::OptimizerOptions& options) {
  const auto text = c10::overloaded(
      [](double* value) { return setting_text(*value); },
      [](int64_t* value) { return std::to_string(*value); },
      [](bool* value) { return std::string(*value ? "true" : "false"); },
      [](std::optional<int64_t>* value) { return *value ? std::to_string(**value) : "none"; },
      [](std::optional<std::string>* value) { return value->value_or("none"); },
      [](auto /*only in state*/) { return std::string(); });
  RunSettings settings;
  for (const auto& [key, field] : fields_of(options)) settings[key] = std::visit(text, field);
  return settings;
}

void set_fields(optim::OptimizerOptions& options, const StoredMap& saved) {
  for (const auto& [key, field] : fields_of(options)) read_field(key, field, saved, {});
}

void set_fields(optim::OptimizerParamState& state, const StoredMap& saved,
                const PlaceTensor& place) {
  for (const auto& [key, field] : fields_of(state)) read_field(key, field, saved, place);
}

}  // namespace hearth::detail
