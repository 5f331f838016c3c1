"""Reading and writing Hugging Face's folders."""

import codecs
import json
import os
import re
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from benchmarks.models_library import CausalLM
from tests.models import tiny


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("name", tiny.MODELS)
def test_transformers_loads_a_model_saved_from_its_config_alone(name, tmp_path):
    peer = tiny.make(name, tmp_path / "in", max_shard_size=20_000)
    ours = CausalLM(tmp_path / "in")
    ours.bridged.forget_source()
    ours.save(tmp_path / "out")
    ids = tiny.token_ids()
    assert torch.equal(tiny.load(tmp_path / "out")(ids).logits, peer(ids).logits)
    # That config.json has rotary embedding in the old spelling.
    tiny.assert_same_logits(CausalLM(tmp_path / "out"), peer)


def test_saving_copies_the_tokenizer_and_leaves_no_stale_file(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    peer = tiny.make("qwen3", source, torch.bfloat16)
    for name in ("tokenizer.json", "chat_template.jinja"):
        (source / name).write_text(name)
    tiny.make("mistral", out)
    for name in ("merges.txt", "notes.txt"):
        (out / name).write_text("of the model before")
    ours = CausalLM(source, dtype=None)

    ours.save(out, max_shard_bytes=20_000)
    assert "model.safetensors" not in names_in(out)
    assert len(list(out.glob("model-*.safetensors"))) > 2
    assert json.loads((out / "config.json").read_text())["dtype"] == "float32"
    tiny.assert_same_logits(ours, tiny.load(out))

    ours.save(out, torch.bfloat16)
    assert names_in(out) == names_in(source) | {"notes.txt"}
    assert (out / "chat_template.jinja").read_text() == "chat_template.jinja"
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    tiny.assert_same_logits(CausalLM(out), peer)


def test_saving_over_a_source_of_links_keeps_its_files_and_what_they_link_to(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    tiny.make("llama", blobs)
    (blobs / "tokenizer.json").write_text("{}")
    before = {path.name: path.read_bytes() for path in blobs.iterdir()}
    shutil.copytree(blobs, snapshot, copy_function=os.symlink)
    ours = CausalLM(snapshot)
    ours.parameters()["norm_weight"].detach().mul_(2)
    ours.save(snapshot)
    assert names_in(snapshot) == before.keys()
    assert {path.name: path.read_bytes() for path in blobs.iterdir()} == before
    tiny.assert_same_logits(ours, tiny.load(snapshot))


@pytest.mark.parametrize("name", ["llama", "llama3"])
def test_a_pickled_state_dict_loads(name, tmp_path):
    peer = tiny.make(name, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(peer.state_dict() | old, tmp_path / "pytorch_model.bin")
    tiny.assert_same_logits(CausalLM(tmp_path), peer)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {}),
        ("mistral", {}),
        ("mistral", {"sliding_window": None, "num_key_value_heads": 32}),
        (
            "mistral",
            {
                "sliding_window": 3,
                "head_dim": 2,
                "layer_types": ["sliding_attention", "full_attention"],
            },
        ),
        ("qwen2", {"sliding_window": 3, "max_window_layers": 0}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 3}),
    ],
)
def test_absent_fields_take_the_familys_defaults(family, fields, tmp_path):
    sizes = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 2}
    text = json.dumps({"model_type": family, "initializer_range": 0.2} | sizes | fields, indent=2)
    (tmp_path / "config.json").write_text(text)
    peer = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(tmp_path)
    )
    peer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    tiny.assert_same_logits(CausalLM(tmp_path), peer)


REFUSED_FIELDS = [
    ({"model_type": "gemma"}, 'model_type is "gemma"'),
    ({"architectures": ["LlamaForSequenceClassification"]}, "architectures is"),
    ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map is"),
    ({"quantization_config": {"bits": 4}}, "quantization_config is"),
    ({"hidden_act": "relu2"}, 'hidden_act is "relu2"'),
    ({"is_causal": False}, "is_causal is false"),
    ({"rope_scaling": {"type": "linear", "factor": 2}}, 'rope_scaling.type is "linear"'),
    ({"rope_parameters": {"rope_type": "yarn"}}, 'rope_parameters.rope_type is "yarn"'),
    ({"rope_parameters": {"rope_type": "llama3"}}, "rope_parameters.factor is missing"),
    ({"rope_parameters": {"mrope_section": [2, 2]}}, "rope_parameters.mrope_section is"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ({"sliding_window": 4}, "sliding_window is 4"),
    ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types is"),
    ({"hidden_size": "32"}, 'hidden_size is "32"; expected an integer'),
    ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
    ({"num_hidden_layers": 3}, "Missing: model.layers.2.input_layernorm.weight"),
    ({"num_hidden_layers": 1}, 'Unexpected: "model.layers.1.'),
    ({"intermediate_size": 40}, "gate_proj.weight is [48, 32], not [40, 32]"),
    ({"tie_word_embeddings": True}, "lm_head.weight differs from model.embed_tokens.weight"),
]


def test_what_hearth_does_not_compute_is_refused_by_name(tmp_path):
    tiny.make("llama3", tmp_path)
    config = tmp_path / "config.json"
    valid = config.read_text()
    for fields, message in REFUSED_FIELDS:
        tiny.edit_json(config, **fields)
        with pytest.raises(RuntimeError, match=f"{tmp_path}.*{re.escape(message)}"):
            CausalLM(tmp_path)
        config.write_text(valid)

    config.write_text('{\n"model_type": "llama",\n}')
    with pytest.raises(RuntimeError, match="not valid JSON at line 3: unexpected '}'"):
        CausalLM(tmp_path)
    config.write_text(valid)

    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"].to(torch.int8)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match=r"lm_head\.weight has the type Char"):
        CausalLM(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "vocab.json"])
def test_saving_spares_files_that_belong_to_no_model(name, tmp_path):
    tiny.make("llama", tmp_path / "in")
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(RuntimeError, match=f"{name}: saving would replace this file"):
        CausalLM(tmp_path / "in").save(tmp_path)
    assert names_in(tmp_path) == {"in", name}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_git_lfs_pointer_is_named(name, tmp_path):
    tiny.make("llama", tmp_path)
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 269060552\n")
    with pytest.raises(RuntimeError, match=f"{name}: this is a Git LFS pointer"):
        CausalLM(tmp_path)
