"""LoRA, against PEFT."""

import re

import peft
import pytest
import torch

from benchmarks.models_library import PROJECTIONS, CausalLM
from tests.models import tiny


def peft_model(peer, **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=12, **options)
    model = peft.get_peft_model(peer, config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, 0.1)
    return model.eval()


def adapters(named_parameters, pattern):
    """By layer, projection, and "a" or "b"."""
    found = ((re.search(pattern, name.lower()), parameter) for name, parameter in named_parameters)
    return {match.groups(): parameter for match, parameter in found if match}


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("qwen3", torch.float32, {"target_modules": "all-linear"}),
        ("qwen2", torch.bfloat16, {"target_modules": ["q_proj", "v_proj"], "use_rslora": True}),
        ("mistral", torch.bfloat16, {"target_modules": r".*\.(k|up|down)_proj"}),
    ],
)
def test_an_adapter_of_pefts_gives_its_logits_and_gradients(name, dtype, options, tmp_path):
    peer = peft_model(tiny.make(name, tmp_path / "base", dtype), **options)
    peer.save_pretrained(tmp_path / "adapter")
    ours = CausalLM(tmp_path / "base", dtype=None)
    ours.load_lora(tmp_path / "adapter")
    ours.set_checkpointing(name == "qwen2")
    ours.set_ffn_recompute(name == "mistral")
    tiny.assert_same_logits(ours, peer)

    tiny.backward_both(ours, peer, tiny.token_ids())
    expected = adapters(peer.named_parameters(), r"\.(\d+)\..*\.(\w+_proj)\.lora_(a|b)")
    actual = adapters(ours.parameters().items(), r"\.(\d+)\..*\.(\w+_proj)_(a|b)$")
    assert actual.keys() == expected.keys()
    assert len(ours.trainable_parameters()) == len(expected)
    for key, parameter in expected.items():
        tiny.assert_close(actual[key].grad, parameter.grad)

    ours.merge_lora()
    assert {p.dtype for p in ours.parameters().values()} == {torch.float32}
    tiny.assert_same_logits(ours, peer)


@pytest.mark.parametrize("targets", [PROJECTIONS, ("v_proj", "gate_proj")])
def test_peft_and_transformers_load_what_hearth_trained(targets, tmp_path):
    base, adapter, merged = (tmp_path / name for name in ("base", "adapter", "merged"))
    peer = tiny.make("llama", base, torch.bfloat16)
    ours = CausalLM(base, dtype=None)
    ours.add_lora(rank=3, alpha=4.5, dropout=0.1, targets=targets)
    tiny.assert_same_logits(ours, peer)

    ids = tiny.token_ids()
    before = ours.loss(ids, ids).item()
    optimizer = torch.optim.Adam(ours.trainable_parameters(), lr=0.02)
    ours.train()
    for _ in range(5):
        optimizer.zero_grad()
        ours.loss(ids, ids).backward()
        optimizer.step()
    ours.train(False)
    assert ours.loss(ids, ids).item() < before - 0.05

    ours.save_lora(adapter)
    ours.save(merged)
    tiny.assert_same_logits(ours, peft.PeftModel.from_pretrained(peer, adapter))
    tiny.assert_same_logits(ours, tiny.load(merged))
    assert torch.equal(CausalLM(adapter, dtype=None).logits(ids), ours.logits(ids))
    with pytest.raises(RuntimeError, match="holds an adapter"):
        ours.save(adapter)
    with pytest.raises(RuntimeError, match="holds another model"):
        ours.save_lora(merged)


REFUSED_FIELDS = [
    ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
    ({"use_dora": True}, "use_dora is true"),
    ({"bias": "all"}, 'bias is "all"'),
    ({"init_lora_weights": "pissa"}, 'init_lora_weights is "pissa"'),
    ({"modules_to_save": ["lm_head"]}, "modules_to_save is"),
    ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern is"),
    ({"layers_to_transform": 0}, "layers_to_transform is 0"),
    ({"a_later_option": 1}, "a_later_option is 1"),
    ({"target_modules": ["q_proj", "lm_head"]}, 'and not "lm_head"'),
    ({"target_modules": ["q_proj", "k_proj"]}, "Missing: base_model.model.model.layers.0"),
    ({"target_modules": ".*v_proj"}, "Unexpected: "),
    ({"target_modules": ["layers.0.self_attn.q_proj"]}, "q_proj in all layers or in none"),
    ({"r": 5}, "lora_A.weight is [4, 32], not [5, 32]"),
]


def test_other_options_of_pefts_are_refused_by_name(tmp_path):
    peer = peft_model(tiny.make("llama", tmp_path / "base"), target_modules=["q_proj"])
    peer.save_pretrained(tmp_path / "adapter")
    config = tmp_path / "adapter" / "adapter_config.json"
    valid = config.read_text()
    ours = CausalLM(tmp_path / "base")
    for fields, message in REFUSED_FIELDS:
        tiny.edit_json(config, **fields)
        with pytest.raises(RuntimeError, match=f"{config.parent}.*{re.escape(message)}"):
            ours.load_lora(config.parent)
        config.write_text(valid)
    assert all(p.requires_grad for p in ours.parameters().values())


@pytest.mark.parametrize("saved_first", [False, True])
def test_an_adapter_names_only_a_folder_with_its_weights(saved_first, tmp_path, capfd):
    tiny.make("llama", tmp_path / "base")
    ours = CausalLM(tmp_path / "base")
    ours.parameters()["norm_weight"].detach().mul_(2)
    if saved_first:
        ours.save(tmp_path / "tuned")
    ours.add_lora()
    ours.save_lora(tmp_path / "adapter")
    assert ("names no base model" in capfd.readouterr().err) != saved_first
    if saved_first:
        ids = tiny.token_ids()
        assert torch.equal(CausalLM(tmp_path / "adapter").logits(ids), ours.logits(ids))
    else:
        with pytest.raises(RuntimeError, match="base_model_name_or_path is null"):
            CausalLM(tmp_path / "adapter")


def test_an_adapters_own_tokenizer_is_saved_with_it(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    peft_model(tiny.make("llama", base), target_modules=["q_proj"]).save_pretrained(adapter)
    for file in (
        base / "tokenizer.json",
        base / "chat_template.jinja",
        adapter / "chat_template.jinja",
    ):
        file.write_text(file.parent.name)
    ours = CausalLM(base)
    ours.load_lora(adapter)
    for save in (ours.save, ours.save_lora):
        out = tmp_path / save.__name__
        save(out)
        assert (out / "tokenizer.json").read_text() == "base"
        assert (out / "chat_template.jinja").read_text() == "adapter"
