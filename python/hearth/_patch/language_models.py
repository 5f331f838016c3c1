"""Which modules of a `transformers` model are patched. language_layers.py has their forwards."""

from collections.abc import Iterator
from typing import Any

import transformers
from torch import nn

from hearth._patch import language_layers as layers
from hearth._patch.forwards import MARK, Replacement
from hearth._patch.language_attention import AttentionConfig, attention, attention_obstacle

FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
LEAST_VERSION = 5

LINEAR = Replacement("Linear on hearth.mixed_linear", layers.linear, layers.linear_obstacle)
ATTENTION = Replacement("attention on hearth.sparse_attention", attention, attention_obstacle)
LOSS = Replacement(
    "the loss on hearth.linear_cross_entropy", layers.causal_lm, layers.loss_obstacle
)
PARTS = {
    "Attention": ATTENTION,
    "MLP": Replacement("the MLP on hearth.gated_ffn", layers.mlp, layers.activation_obstacle),
    "RMSNorm": Replacement("RMSNorm on hearth.fused_rms_norm", layers.norm),
    "ForCausalLM": LOSS,
}
REPLACEMENTS = {
    (f"transformers.models.{family.lower()}.modeling_{family.lower()}", family + part): replacement
    for family in FAMILIES
    for part, replacement in PARTS.items()
}
NO_LOGITS = (
    "In training mode with labels, the model returns no logits, since the fused loss never makes "
    "them. hearth.patch(model, keep_logits=True) keeps them."
)
HUB_KERNELS_OFF = "The Hub's kernels (use_kernels) are off for as long as the model is patched."
HAD_HUB_KERNELS = "_hearth_had_hub_kernels"


def examine(
    model: nn.Module, keep_logits: bool
) -> Iterator[tuple[str, nn.Module, Replacement | str]]:
    """Each module of interest, with its replacement or with the reason why it has none."""
    _turn_off_hub_kernels(model)
    for name, module in model.named_modules():
        verdict = _verdict(module)
        if verdict is None:
            continue
        yield name, module, "keep_logits is set" if keep_logits and verdict is LOSS else verdict
        # The caller has now acted on that verdict. What it left alone stays whole.
        if verdict is LOSS:
            yield from _projections(module.get_submodule("lm_head"), f"{name}.lm_head".lstrip("."))
        elif MARK in vars(module):
            yield from _projections(module, name)


def _turn_off_hub_kernels(model: nn.Module) -> None:
    """With those on, each change between `train` and `eval` gives the norms a new forward."""
    modules: list[Any] = list(model.modules())
    for owner in modules:
        if vars(owner).get("_use_kernels") and any(map(_verdict_is_known, owner.modules())):
            owner.use_kernels = False
            vars(owner)[HAD_HUB_KERNELS] = True


def _projections(owner: nn.Module, name: str) -> Iterator[tuple[str, nn.Module, Replacement]]:
    """These include the layers within PEFT's wrappers."""
    for each_name, module in owner.named_modules(prefix=name):
        if type(module) is nn.Linear:
            yield each_name, module, LINEAR


def _verdict(module: nn.Module) -> Replacement | str | None:
    kind = type(module)
    for base in kind.__mro__:
        replacement = REPLACEMENTS.get((base.__module__, base.__name__))
        if replacement is None:
            continue
        if base is not kind:
            return (
                f"{kind.__name__} is a subclass of {base.__name__}, and may compute something else"
            )
        if int(transformers.__version__.partition(".")[0]) < LEAST_VERSION:
            return (
                f"Hearth needs transformers {LEAST_VERSION}, and this is {transformers.__version__}"
            )
        return replacement
    is_model = any(base.__name__ == "PreTrainedModel" for base in kind.__mro__)
    if is_model and not any(_verdict_is_known(each) for each in module.modules()):
        return f"{kind.__name__} is of none of the families {', '.join(FAMILIES)}"
    return None


def _verdict_is_known(module: nn.Module) -> bool:
    return any((base.__module__, base.__name__) in REPLACEMENTS for base in type(module).__mro__)


def finish(model: nn.Module) -> list[str]:
    """Gives each module the settings that go with its state, and returns the notes."""
    modules: list[Any] = list(model.modules())
    notes = set()
    for module in modules:
        config, mark = vars(module).get("config"), vars(module).get(MARK)
        if isinstance(config, AttentionConfig):
            module.config = config.original
        if mark == ATTENTION.description:
            module.config = AttentionConfig(module.config)
        if mark == LOSS.description:
            notes.add(NO_LOGITS)
        if HAD_HUB_KERNELS in vars(module):
            if any(MARK in vars(each) for each in module.modules()):
                notes.add(HUB_KERNELS_OFF)
            else:
                del vars(module)[HAD_HUB_KERNELS]
                module.use_kernels = True
    return sorted(notes)
