"""Tiny random models from transformers, and their parameters under Hearth's names."""

import json
import re

import torch
import transformers

VOCABULARY = 97
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "pad_token_id": 3}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "rms_norm_eps": 1e-2, "head_dim": 16}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 12}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True, "rms_norm_eps": 1e-2}),
}

OUR_NAMES = {
    r"^model\.embed_tokens\.weight": "embedding",
    r"^lm_head\.weight": "head",
    r"^model\.norm\.weight": "norm_weight",
    r"^model\.layers": "blocks",
    r"post_attention_layernorm\.": "ffn.norm_",
    r"input_layernorm\.": "norm_",
    r"self_attn\.(.)_norm\.": r"attention.\1_norm_",
    r"self_attn\.[qkv]_proj": "attention.in_proj",
    r"self_attn\.o_proj": "attention.out_proj",
    r"mlp\.(gate|up)_proj": "ffn.gate_up",
    r"mlp\.down_proj": "ffn.down",
}


def make(name, folder, dtype=torch.float32, **saving):
    """Saves the model, and returns it in float32. No norm or bias keeps its neutral start."""
    family, options = MODELS[name]
    config = transformers.AutoConfig.for_model(family, **SIZES, **json.loads(json.dumps(options)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in parameter_name else 0.0, 0.2)
    model.to(dtype).save_pretrained(folder, **saving)
    return load(folder)


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def token_ids(length=20):
    return torch.randint(VOCABULARY, (2, length))


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def assert_close(actual, expected, tolerance=1e-4):
    """The tolerance is a share of the largest expected value."""
    scale = max(expected.abs().max().item(), 1e-2)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def assert_same_logits(ours, peer):
    ids = token_ids()
    assert_close(ours.logits(ids), peer(ids).logits)


def backward_both(ours, peer, ids):
    """Compares the losses, and leaves their gradients."""
    labels = ids.clone()
    labels[:, 3:6] = -100
    result = peer(ids, labels=labels)
    actual = ours.loss(ids[:, :-1], labels[:, 1:])
    assert_close(actual, result.loss)
    # That loss is float32 even in a float64 model.
    expected = torch.nn.functional.cross_entropy(result.logits[:, :-1].mT, labels[:, 1:])
    (actual + expected).backward()


def assert_same_gradients(ours, peer, ids, tolerance=1e-4):
    backward_both(ours, peer, ids)
    packed = {}
    for name, parameter in peer.named_parameters():
        for theirs, replacement in OUR_NAMES.items():
            name = re.sub(theirs, replacement, name)
        packed.setdefault(name, []).append(parameter.grad)
    parameters = ours.parameters()
    assert parameters.keys() == packed.keys()
    for name, parts in packed.items():
        assert_close(parameters[name].grad, torch.cat(parts).float(), tolerance)
