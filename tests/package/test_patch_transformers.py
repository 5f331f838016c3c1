"""hearth.patch on transformers' models, against the same models without it."""

import contextlib
import copy
import functools
import inspect

import accelerate
import peft
import pytest
import torch
import transformers

import hearth
from tests.models import tiny
from tests.models.tiny import assert_close
from tests.package.support import kernels_in, patched_copy

KERNELS = {"sparse_attention", "gated_ffn", "fused_rms_norm", "linear_cross_entropy"}


@pytest.fixture
def llama(tmp_path):
    return tiny.make("llama", tmp_path)


def padded_batch(length=40):
    ids = tiny.token_ids(length)
    mask = torch.ones_like(ids)
    mask[1, -7:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def assert_same_step(ours, peer, batch, tolerance=1e-4):
    """Returns the kernels that ran."""
    with hearth.force_path("cpu", "sparse_attention"), hearth.record_paths() as reports:
        losses = [model.train()(**batch).loss for model in (ours, peer)]
    assert_close(*losses, tolerance)
    gradients = [
        torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
        for loss, model in zip(losses, (ours, peer), strict=True)
    ]
    for actual, expected in zip(*gradients, strict=True):
        assert_close(actual, expected, tolerance)
    return kernels_in(reports)


@pytest.mark.parametrize("name", tiny.MODELS)
def test_a_model_gives_what_it_gave(name, tmp_path):
    peer = tiny.make(name, tmp_path)
    ours = copy.deepcopy(peer)
    assert not hearth.patch(ours).left
    torch.testing.assert_close(ours.state_dict(), peer.state_dict(), rtol=0, atol=0)
    assert inspect.signature(ours.forward) == inspect.signature(peer.forward)
    batch = padded_batch()
    assert_close(ours(**batch).logits, peer(**batch).logits)
    assert assert_same_step(ours, peer, batch) >= KERNELS
    ids = tiny.token_ids(11)
    assert "gated_activation" in assert_same_step(ours, peer, {"input_ids": ids, "labels": ids})


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str
)
def test_generate_gives_the_same_text(name, options, tmp_path):
    peer = tiny.make(name, tmp_path)
    ids = tiny.token_ids(9)
    left_padded = torch.ones_like(ids)
    left_padded[1, :3] = 0
    for mask in torch.ones_like(ids), left_padded:
        with hearth.record_paths() as reports:
            texts = [
                model.generate(
                    ids, attention_mask=mask, max_new_tokens=8, pad_token_id=0, **options
                )
                for model in (patched_copy(peer), peer)
            ]
        assert torch.equal(*texts)
        assert "sparse_attention" in {report.op for report in reports}


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": torch.tensor(500)},
        {"shift_labels": torch.arange(80).view(2, 40)},
        {
            "attention_mask": None,
            "position_ids": (torch.arange(40) % 25).expand(2, -1),
            "use_cache": False,
        },
        {"attention_mask": torch.randn(2, 1, 40, 40)},
    ],
    ids=["items", "shifted", "packed", "additive mask"],
)
def test_the_arguments_of_a_step_keep_their_meaning(llama, extra):
    assert assert_same_step(patched_copy(llama), llama, padded_batch() | extra) >= KERNELS


def test_only_the_fused_loss_returns_no_logits(llama):
    batch, ours = padded_batch(), copy.deepcopy(llama).train()
    expected = llama(**batch).logits
    assert "returns no logits" in str(hearth.patch(ours))
    assert ours(**batch).logits is None
    assert_close(ours(**batch | {"labels": None}).logits, expected)
    report = hearth.patch(ours, keep_logits=True)
    assert report.left == {"": "keep_logits is set"}
    assert "logits" not in "".join(report.notes)
    assert_close(ours(**batch).logits, expected)


def test_gradient_checkpointing_and_autocast(llama):
    ours = patched_copy(llama)
    ours.gradient_checkpointing_enable()
    assert assert_same_step(ours, llama, padded_batch()) >= KERNELS
    with torch.autocast("cpu", torch.bfloat16):
        ids = tiny.token_ids()
        assert_close(ours(ids).logits, llama(ids).logits, 5e-2)


def test_bfloat16_weights(llama):
    assert assert_same_step(patched_copy(llama.bfloat16()), llama, padded_batch(), 0.1) >= KERNELS


def test_what_is_saved_and_what_is_unpatched_know_nothing_of_hearth(llama, tmp_path):
    ours, ids = patched_copy(llama), tiny.token_ids()
    ours.save_pretrained(tmp_path / "saved")
    assert "hearth" not in (tmp_path / "saved" / "config.json").read_text()
    hearth.unpatch(ours)
    assert ours.model.layers[0].self_attn.config is ours.config
    assert ours.use_kernels == llama.use_kernels
    with hearth.record_paths() as reports:
        for model in ours, tiny.load(tmp_path / "saved"):
            assert torch.equal(model(ids).logits, llama(ids).logits)
    assert not reports


def test_what_cannot_be_done_exactly_is_left_and_listed(llama):
    class Scaled(type(llama.model.norm)):
        def forward(self, x):
            return 2 * super().forward(x)

    llama.model.norm.__class__ = Scaled
    llama.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    llama.lm_head.register_forward_hook(lambda module, arguments, out: out / 2)
    llama.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, arguments, out: -out)
    llama.set_attn_implementation("eager")
    ours = copy.deepcopy(llama)
    left = hearth.patch(ours).left
    assert "Scaled is a subclass" in left["model.norm"]
    assert "Tanh" in left["model.layers.0.mlp"]
    assert "lm_head has a hook" in left[""]
    assert "'eager'" in left["model.layers.1.self_attn"]
    assert "gated_activation" in assert_same_step(ours, llama, padded_batch())


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        out = function(*args, **kwargs)
        return (2 * out[0], None) if isinstance(out, tuple) else 2 * out

    return wrapper


@pytest.mark.parametrize("patch_first", [True, False])
def test_code_that_others_replace_still_runs(llama, monkeypatch, patch_first):
    llama.use_kernels = False  # With those, `train` drops an activation's own forward.
    ours = patched_copy(llama) if patch_first else copy.deepcopy(llama)
    norm, functions = type(llama.model.norm), transformers.AttentionInterface._global_mapping
    monkeypatch.setattr(norm, "forward", doubled(norm.forward))
    monkeypatch.setitem(functions, "sdpa", doubled(functions["sdpa"]))
    for model in ours, llama:
        model.model.layers[0].mlp.act_fn.forward = torch.tanh
    if not patch_first:
        assert "was replaced" in hearth.patch(ours).left["model.norm"]
    with pytest.warns(hearth.FallbackWarning) if patch_first else contextlib.nullcontext():
        assert_same_step(ours, llama, padded_batch())


def test_an_attention_shares_the_models_config(llama):
    hearth.patch(llama)
    llama.model.layers[0].self_attn.config.attention_dropout = 0.25
    assert llama.config.attention_dropout == 0.25


def test_patching_again_keeps_what_accelerate_has_wrapped(llama):
    hearth.patch(llama)
    accelerate.hooks.add_hook_to_module(llama, accelerate.hooks.ModelHook())
    assert not hearth.patch(llama).left
    assert llama.train()(**padded_batch()).logits is None


def test_another_family_is_left_whole():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9)
    report = hearth.patch(transformers.GPT2LMHeadModel(config))
    assert not report.replaced
    assert "GPT2LMHeadModel is of none of the families" in report.left[""]


@pytest.mark.parametrize("patch_first", [False, True])
def test_peft(llama, patch_first):
    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    peer = with_lora(copy.deepcopy(llama))
    ours = with_lora(patched_copy(llama)) if patch_first else patched_copy(peer)
    assert "linear_cross_entropy" in assert_same_step(ours, peer, padded_batch())
    ids = tiny.token_ids()
    assert_close(ours.merge_and_unload()(ids).logits, peer(ids).logits)


def test_trainer(llama, tmp_path):
    rows = [{"input_ids": ids, "labels": ids, "unused": "x"} for ids in torch.randint(97, (8, 40))]
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    ours, results = patched_copy(llama), []
    with hearth.record_paths() as reports:
        for model in ours, llama:
            trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
            results.append([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
    assert "linear_cross_entropy" in kernels_in(reports)
    assert results[0] == pytest.approx(results[1], rel=1e-4)
    torch.testing.assert_close(ours.state_dict(), llama.state_dict())
