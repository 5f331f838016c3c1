"""What CausalLM computes, against transformers."""

import collections

import pytest
import torch
import transformers

from benchmarks.models_library import CausalLM
from tests.models import tiny


def greedy(peer, prompt, count):
    ids = torch.tensor([prompt])
    text = peer.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return text[0, len(prompt) :].tolist()


def test_smollm2_has_the_logits_gradients_and_greedy_text_of_transformers(smollm2):
    ours, peer = CausalLM(smollm2), tiny.load(smollm2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    prompt = tokenizer.encode("The capital of France is Paris, and the capital of Italy is")
    ids = torch.tensor([prompt])
    with torch.no_grad():
        tiny.assert_close(ours.logits(ids), peer(ids).logits)
    expected = greedy(peer, prompt, 12)
    assert ours.generate(prompt, 12) == expected
    assert CausalLM(smollm2, dtype=None).generate(prompt, 12) == expected
    # In float32, transformers' own gradients are off by 1e-3.
    tiny.assert_same_gradients(ours, peer.double(), ids, tolerance=3e-4)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_logits_gradients_and_cache(name, tmp_path):
    peer = tiny.make(name, tmp_path)
    ours = CausalLM(tmp_path)
    ids = tiny.token_ids(70)
    ids[0, 10] = 3  # One model's padding token.
    expected = peer(ids).logits
    tiny.assert_close(ours.logits(ids), expected)
    tiny.assert_same_gradients(ours, peer, ids)

    lengths = [9, 1, 30, 2] + [1] * 28
    ends = torch.tensor(lengths).cumsum(0) - 1
    cached = torch.stack(ours.cached_logits(ids.split(lengths, 1)), 1)
    tiny.assert_close(cached, expected[:, ends])


def test_recomputing_the_ffn_saves_less_and_keeps_the_gradients(tmp_path):
    peer = tiny.make("llama", tmp_path)
    ours = CausalLM(tmp_path)
    ids = tiny.token_ids(70)

    def saved_elements():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            ours.loss(ids, ids)
        return sum(sizes)

    before = saved_elements()
    ours.set_ffn_recompute()
    gate_and_up = 2 * peer.config.intermediate_size * peer.config.num_hidden_layers
    assert before - saved_elements() >= gate_and_up * ids.numel()
    tiny.assert_same_gradients(ours, peer, ids)


def test_packed_documents_give_the_losses_of_each_alone(tmp_path):
    tiny.make("qwen2", tmp_path)
    ours = CausalLM(tmp_path)
    ids, targets = tiny.token_ids(80), tiny.token_ids(80)
    lengths = [[3, 66, 11], [40, 1, 39]]
    documents = torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in lengths])
    packed = ours.loss(ids, targets, documents, "none")
    for row, sizes in enumerate(lengths):
        pieces = zip(ids[row].split(sizes), targets[row].split(sizes), strict=True)
        alone = [ours.loss(x[None], y[None], reduction="none")[0] for x, y in pieces]
        tiny.assert_close(packed[row], torch.cat(alone))
    tiny.assert_close(ours.loss(ids, targets, documents, "sum"), packed.sum())


def test_weights_kept_in_bfloat16_compute_in_float32(tmp_path):
    peer = tiny.make("llama-biased", tmp_path, torch.bfloat16)
    ours = CausalLM(tmp_path, dtype=None)
    for name, parameter in ours.parameters().items():
        assert parameter.dtype == (torch.float32 if "norm" in name else torch.bfloat16)
    tiny.assert_same_logits(ours, peer)


def test_generation_stops_at_the_generation_configs_ids(tmp_path):
    peer = tiny.make("mistral", tmp_path)
    peer.generation_config.eos_token_id = None
    prompt = [5, 6, 7]
    text = greedy(peer, prompt, 30)
    assert CausalLM(tmp_path).generate(prompt, 30, stop_ids=[]) == text
    stop = text[6]
    tiny.edit_json(tmp_path / "generation_config.json", eos_token_id=[1000, stop])
    assert CausalLM(tmp_path).generate(prompt, 30) == text[: text.index(stop)]


@pytest.mark.parametrize(("top_k", "top_p"), [(4, 1.0), (0, 0.4), (8, 0.7)])
def test_sampling_follows_the_distribution_of_transformers(top_k, top_p, tmp_path):
    peer = tiny.make("llama3", tmp_path)
    ours = CausalLM(tmp_path)
    scores = peer(torch.tensor([[5]])).logits[:, -1].detach() / 0.7
    scores = transformers.TopKLogitsWarper(top_k or tiny.VOCABULARY)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(1)[0]
    draws = 600
    counts = collections.Counter(
        ours.generate([5], 1, 0.7, top_k, top_p, seed, stop_ids=[])[0] for seed in range(draws)
    )
    assert sorted(counts) == expected.nonzero().flatten().tolist()
    for token, count in counts.items():
        assert count / draws == pytest.approx(expected[token].item(), abs=0.06)
