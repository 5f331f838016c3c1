import json
import random
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import tokenizers
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

from benchmarks import ranks
from benchmarks.library import BUILD_DIR
from tests.models.tiny import edit_json

CONTEXT = 48
EXACT = ("--device", "cpu", "--precision", "fp32")
PROMPT = "the fox"
WORDS = ["the", "fox", "heron", "paints", "counts", "café", "火", "stones", "red", "boats"]


def words(source, fewest, most):
    return " ".join(source.choices(WORDS, k=source.randint(fewest, most)))


def as_lines(examples):
    return "".join(json.dumps(example, ensure_ascii=False) + "\n" for example in examples)


SOURCE = random.Random(0)
TEXT = "".join(words(SOURCE, 3, 9) + ".\n" for _ in range(150))
EXAMPLES = [
    {"prompt": f"{i} {words(SOURCE, 1, 9)}:", "completion": " " + words(SOURCE, 1, 12)}
    for i in range(60)
]


@dataclass
class Tiny:
    model: Path
    text: Path
    examples: Path

    def flags(self, *more, model=None):
        common = ("--context", CONTEXT, "--prompt", PROMPT, "--max-new-tokens", 12, "--threads", 1)
        return ("--model", model or self.model, *common, *EXACT, *more)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random Llama in bf16, whose tokenizer puts <s> before a text."""
    folder = tmp_path_factory.mktemp("tiny")
    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer, bpe.decoder = bytes_(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<s>", "</s>"], initial_alphabet=bytes_.alphabet()
    )
    bpe.train_from_iterator([TEXT], trainer)
    bpe.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder / "model")
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,  # so that a token's loss depends on those before it
        tie_word_embeddings=True,
        bos_token_id=0,
        eos_token_id=1,
    )
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder / "model")
    (folder / "text.txt").write_text(TEXT)
    (folder / "examples.jsonl").write_text(as_lines(EXAMPLES))
    return Tiny(folder / "model", folder / "text.txt", folder / "examples.jsonl")


class Peer:
    """What transformers makes of a folder, on one unpacked sequence at a time."""

    def __init__(self, folder, loader=AutoModelForCausalLM):
        self.model = loader.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def loss(self, pairs):
        """The mean over all targets, in pairs of ids that are only read and ids that are scored."""
        total = 0
        for read, scored in pairs:
            labels = torch.tensor([[-100] * len(read) + scored])
            total += self.model(torch.tensor([read + scored]), labels=labels).loss * len(scored)
        return total / sum(len(scored) for _, scored in pairs)

    def text_loss(self, ids, context):
        lead = self.tokenizer.encode("")
        room = context - len(lead)
        starts = range(0, len(ids) - 1, room)
        return self.loss([([*lead, ids[i]], ids[i + 1 : i + 1 + room]) for i in starts]).item()

    def held_out_loss(self):
        ids = self.encode(TEXT)
        return self.text_loss(ids[-(len(ids) // 10) :], CONTEXT)

    def examples_loss(self, examples):
        end = self.tokenizer.eos_token_id
        encode = self.tokenizer.encode
        return self.loss(
            [(encode(e["prompt"]), [*self.encode(e["completion"]), end]) for e in examples]
        )

    def greedy(self, prompt, count):
        inputs = self.tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
        ids = self.model.generate(**inputs, max_new_tokens=count, do_sample=False)[0].tolist()
        new = ids[inputs.input_ids.shape[1] :]
        return self.tokenizer.decode(new[:-1] if new[-1] == self.tokenizer.eos_token_id else new)


@pytest.fixture
def finetune(programs, tiny):
    return lambda *flags, **where: programs.result("finetune_lm", *tiny.flags(*flags, **where))


def close(value):
    return pytest.approx(value, abs=2e-5)


def test_a_tuned_model_is_the_same_to_transformers(finetune, tiny, tmp_path):
    result = finetune("--text", tiny.text, "--steps", 20, "--lr", 0.01, "--output", tmp_path)
    before, after = Peer(tiny.model), Peer(tmp_path)
    assert result["initial_loss"] == close(before.held_out_loss())
    assert result["validation_loss"] == close(after.held_out_loss())
    assert result["validation_loss"] < result["initial_loss"] - 1
    assert result["generated"] == after.greedy(PROMPT, 12)
    assert result["trainable_parameters"] == before.model.num_parameters()
    assert result["validation_tokens"] == len(before.encode(TEXT)) // 10 - 1
    assert {w.dtype for w in load_file(tmp_path / "model.safetensors").values()} == {torch.float32}


def test_no_held_out_token_is_trained_on(finetune, tiny, tmp_path):
    outputs = []
    for ending in (" fox", " red"):
        (tmp_path / "text").write_text(TEXT + "." + ending * 30)
        flags = ("--validation-tokens", 30, "--batch", 100, "--steps", 1)
        finetune("--text", tmp_path / "text", *flags, "--output", tmp_path / "out")
        outputs.append((tmp_path / "out" / "model.safetensors").read_bytes())
    assert outputs[0] == outputs[1]


def test_packed_examples_train_as_unpacked_completions_do(finetune, tiny, tmp_path):
    steps, rate = 3, 0.003
    result = finetune(
        *("--text", tiny.examples, "--steps", steps, "--batch", 100, "--micro-batch", 7),
        *("--lr", rate, "--warmup", 0, "--metrics", tmp_path, "--eval-every", 2),
    )
    assert result["rows"] < len(EXAMPLES) / 2
    peer = Peer(tiny.model)
    assert result["initial_loss"] == close(peer.examples_loss(EXAMPLES[-6:]).item())

    optimizer = torch.optim.AdamW(peer.model.parameters(), rate, weight_decay=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps, rate / 10)
    for _ in range(steps):
        peer.examples_loss(EXAMPLES[:-6]).backward()
        torch.nn.utils.clip_grad_norm_(peer.model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    expected = peer.examples_loss(EXAMPLES[-6:]).item()
    assert result["validation_loss"] == pytest.approx(expected, abs=2e-4)
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if row["tag"] == "validation/loss"] == [0, 2, 3]


def test_an_adapter_loads_in_peft_and_here_and_merges(finetune, tiny, tmp_path):
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    lora = ("--lora-rank", 4, "--lora-targets", "q_proj,down_proj", "--lr", 0.01)
    result = finetune("--text", tiny.text, "--steps", 10, *lora, "--output", adapter)
    assert result["trainable_parameters"] == 2 * 4 * ((32 + 32) + (64 + 32))
    assert result["validation_loss"] < result["initial_loss"] - 0.1
    again = finetune(
        "--text", tiny.text, "--steps", 0, "--merge", "--output", merged, model=adapter
    )
    assert again["initial_loss"] == close(result["validation_loss"])
    for peer in Peer(adapter, AutoPeftModelForCausalLM), Peer(merged):
        assert result["validation_loss"] == close(peer.held_out_loss())
        assert result["generated"] == peer.greedy(PROMPT, 12)


def test_an_adapter_as_peft_saves_it_runs_on_a_named_base(programs, finetune, tiny, tmp_path):
    peer = Peer(tiny.model)
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peer.model = get_peft_model(peer.model, config)
    config.base_model_name_or_path = "someone/model"
    peer.model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert "--base-model" in programs.error("finetune_lm", *tiny.flags(model=tmp_path))
    flags = ("--base-model", tiny.model, "--text", tiny.text, "--steps", 0)
    assert finetune(*flags, model=tmp_path)["initial_loss"] == close(peer.held_out_loss())
    over_base = tiny.flags(*flags, "--merge", "--output", tiny.model, model=tmp_path)
    assert "would overwrite the adapter's base" in programs.error("finetune_lm", *over_base)


def test_without_steps_it_only_generates(programs, finetune, tiny):
    done = programs.run("finetune_lm", *tiny.flags("--steps", 0))
    assert done.stdout == PROMPT + Peer(tiny.model).greedy(PROMPT, 12) + "\n"
    marked = programs.run(
        "finetune_lm",
        "--prompt",
        "<s>" + PROMPT,
        "--model",
        tiny.model,
        *EXACT,
        "--steps",
        0,
        "--max-new-tokens",
        12,
    )
    assert marked.stdout == "<s>" + done.stdout
    sampled = [finetune("--steps", 0, "--temperature", 1, "--seed", seed) for seed in (1, 1, 2)]
    assert sampled[0]["generated"] == sampled[1]["generated"] != sampled[2]["generated"]
    assert sampled[0]["validation_loss"] is None


@pytest.mark.parametrize("lora", [(), ("--lora-rank", 2)])
def test_the_end_token_is_saved_with_the_model(finetune, tiny, tmp_path, lora):
    flags = ("--text", tiny.examples, "--steps", 1, "--end-token", "<s>", *lora)
    finetune(*flags, "--output", tmp_path / "first")
    finetune("--steps", 0, "--output", tmp_path / "second", model=tmp_path / "first")
    assert GenerationConfig.from_pretrained(tmp_path / "second").eos_token_id == [1, 0]


def test_warns_of_a_model_that_is_replaced_and_of_a_loss_that_rose(programs, tiny, tmp_path):
    shutil.copytree(tiny.model, tmp_path / "out")
    flags = ("--steps", 2, "--lr", 10, "--output", tmp_path / "out")
    notes = programs.run("finetune_lm", *tiny.flags(*flags)).stderr
    assert "will be replaced" in notes
    assert "The validation loss rose" in notes


def test_without_a_text_it_trains_on_its_own(programs, tiny):
    done = programs.run("finetune_lm", *tiny.flags("--steps", 5, "--json"))
    result = json.loads(done.stdout)
    assert "generated sentences" in done.stderr
    assert "the tuned model is not kept" in done.stderr
    assert result["validation_loss"] < result["initial_loss"]


@pytest.mark.parametrize("lora", [(), ("--lora-rank", 2, "--lora-dropout", 0.1)])
def test_a_stopped_run_resumes_exactly(programs, finetune, tiny, tmp_path, lora):
    flags = ("--text", tiny.examples, "--steps", 150, *lora)
    whole = finetune(*flags)
    flags += ("--checkpoint", tmp_path, "--checkpoint-every", 2)
    checkpoint = tmp_path / "checkpoint.safetensors"
    with programs.start("finetune_lm", *tiny.flags(*flags)) as process:
        programs.wait_for_new(checkpoint, process)
        process.terminate()
        process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    resumed = finetune(*flags[:-2])
    assert 0 < resumed["resumed_from_step"] < 150
    for key in ("initial_loss", "validation_loss", "generated"):
        assert resumed[key] == whole[key]
    weights = [w for name, w in load_file(checkpoint).items() if name.startswith("model.")]
    assert (sum(map(torch.numel, weights)) < whole["parameters"]) == bool(lora)


def test_a_checkpoint_of_another_run_is_refused(programs, finetune, tiny, tmp_path):
    run = ("--steps", 2, "--checkpoint", tmp_path / "run")
    finetune(*run, "--text", tiny.text, "--lora-rank", 2, "--merge", "--output", tmp_path / "other")
    shutil.copytree(tiny.model, tmp_path / "rotated")
    edit_json(tmp_path / "rotated" / "config.json", rope_parameters={"rope_theta": 500})
    fewer = tiny.flags("--steps", 1, *run[2:], "--text", tiny.text, "--lora-rank", 2)
    assert "is at step 2, beyond --steps 1" in programs.run("finetune_lm", *fewer).stderr
    for text, rank, model, cause in [
        (tiny.examples, 2, None, "different --text"),
        (tiny.text, 4, None, "--lora-rank 2, not 4"),
        (tiny.text, 2, tmp_path / "other", "different --model"),
        (tiny.text, 2, tmp_path / "rotated", "different --model"),
    ]:
        flags = tiny.flags(*run, "--text", text, "--lora-rank", rank, model=model)
        assert cause in programs.error("finetune_lm", *flags)


@pytest.mark.parametrize(
    "more", [("--batch", 5, "--micro-batch", 2), ("--batch", 1, "--lora-rank", 2)]
)
def test_two_ranks_end_where_one_does(finetune, tiny, more):
    flags = ("--text", tiny.examples, "--steps", 8, "--lr", 0.003, *more)
    alone = finetune(*flags)
    both = ranks.result(2, [BUILD_DIR / "bin" / "finetune_lm", *tiny.flags(*flags), "--json"])
    assert both["world_size"] == 2
    assert both["initial_loss"] == close(alone["initial_loss"])
    assert both["validation_loss"] == pytest.approx(alone["validation_loss"], abs=1e-4)


def test_examples_are_known_however_they_were_saved(finetune, tiny, tmp_path):
    saved = "\n" + as_lines(EXAMPLES).replace("\n", "\n\n")
    (tmp_path / "notes.txt").write_text(saved, encoding="utf-8-sig", newline="\r\n")
    clean, other = (
        finetune("--text", path, "--steps", 2) for path in (tiny.examples, tmp_path / "notes.txt")
    )
    assert other["examples"] == len(EXAMPLES)
    assert other["validation_loss"] == clean["validation_loss"]


def test_says_what_became_of_unusual_examples(programs, tiny, tmp_path):
    long = " fox" * 100
    unusual = [{"prompt": "a", "completion": long}, {"text": long, "id": 1}, {"text": ""}]
    (tmp_path / "a.jsonl").write_text(as_lines([*unusual, EXAMPLES[0], EXAMPLES[1], EXAMPLES[1]]))
    flags = tiny.flags("--text", tmp_path / "a.jsonl", "--steps", 0, "--json")
    done = programs.run("finetune_lm", *flags)
    assert "longer than the context, on line(s) 1. --context 102 fits all" in done.stderr
    for note in ("1 empty", "1 text(s) take several rows", "ignored the key(s) id"):
        assert note in done.stderr
    result, peer = json.loads(done.stdout), Peer(tiny.model)
    # The last example has a copy, so the one before those is held out.
    assert result["initial_loss"] == close(peer.examples_loss(EXAMPLES[:1]).item())
    repeated = len(peer.encode(EXAMPLES[1]["completion"])) + 1
    assert result["training_tokens"] == 101 + 2 * repeated


def test_examples_may_be_written_by_a_chat_template_or_from_a_table(
    programs, finetune, tiny, tmp_path
):
    marked = [
        {"prompt": "<s>" + e["prompt"], "completion": e["completion"] + "</s>\n"} for e in EXAMPLES
    ]
    (tmp_path / "a.jsonl").write_text(as_lines(marked))
    clean = finetune("--text", tiny.examples, "--steps", 0)
    assert (
        finetune("--text", tmp_path / "a.jsonl", "--steps", 0)["initial_loss"]
        == clean["initial_loss"]
    )

    rows = [
        {"prompt": None, "completion": None, "text": "a fox"},
        {"prompt": "a", "completion": "", "text": None},
    ]
    (tmp_path / "a.jsonl").write_text(as_lines(rows))
    done = programs.run("finetune_lm", *tiny.flags("--text", tmp_path / "a.jsonl", "--steps", 0))
    assert "2 example(s)" in done.stderr
    assert "1 completion(s) are empty" in done.stderr

    (tmp_path / "a.csv").write_text("prompt,completion\n" + "a,b\n" * 9)
    assert "this is a table" in programs.error(
        "finetune_lm", *tiny.flags("--text", tmp_path / "a.csv")
    )


def test_only_the_last_rows_of_a_long_text_are_held_out(finetune, tmp_path):
    (tmp_path / "a.jsonl").write_text(as_lines([{"text": TEXT}]))
    result = finetune("--text", tmp_path / "a.jsonl", "--steps", 0)
    assert 0 < result["validation_tokens"] < result["training_tokens"] / 8


def test_a_validation_file_is_held_out_whole(programs, tiny, tmp_path):
    (tmp_path / "a.jsonl").write_text(as_lines(EXAMPLES[:9]))
    flags = ("--text", tiny.examples, "--validation-text", tmp_path / "a.jsonl", "--steps", 0)
    done = programs.run("finetune_lm", *tiny.flags(*flags, "--json"))
    assert "9 held-out example(s) have a copy" in done.stderr
    expected = Peer(tiny.model).examples_loss(EXAMPLES[:9]).item()
    assert json.loads(done.stdout)["initial_loss"] == close(expected)


GOOD = '{"prompt": "a", "completion": "b"}\n'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (GOOD + '\n{"prompt": "a", "compl', "line 3 is not valid JSON"),
        ("Exported today\n" + GOOD * 3, "line 1 is not valid JSON"),
        (GOOD + '{"prompt": "a"}', 'line 2 has no "completion"'),
        (GOOD + '{"prompt": "a", "completion": 4}', 'line 2: "completion" is of the type number'),
        ('{"messages": []}', 'line 1 has the keys ["messages"]'),
        (f"[\n{GOOD}]", "this is one JSON array"),
        (GOOD, "it has 1 example(s); expected at least 2"),
        (GOOD.replace('"b"', f'"{" fox" * 60}"') * 2, "2 example(s) do not fit a context of 48"),
        ("a", "it has 1 token(s); expected at least 4"),
    ],
)
def test_a_bad_text_is_named(programs, tiny, tmp_path, content, cause):
    (tmp_path / "data").write_text(content)
    error = programs.error("finetune_lm", *tiny.flags("--text", tmp_path / "data"))
    assert f"{tmp_path / 'data'}: {cause}" in error


def test_bad_flags_fail_before_the_training(programs, tiny, tmp_path):
    for flags, cause in [
        (("--output", tiny.text), str(tiny.text)),
        (("--output", tiny.model), "would overwrite --model"),
        (("--output", tmp_path, "--merge"), "--merge needs --lora-rank"),
        (("--lora-rank", 2, "--lora-targets", "query"), "query"),
        (("--lr", "nan"), "--lr"),
        *(
            ((flag, ""), f"{flag}: the value is empty")
            for flag in ("--output", "--text", "--checkpoint")
        ),
    ]:
        assert cause in programs.error("finetune_lm", *tiny.flags(*flags))
    assert "hf download" in programs.error("finetune_lm", "--model", "someone/model")


def test_smollm2_learns_with_the_default_rate(programs, smollm2, tmp_path):
    (tmp_path / "text").write_text(TEXT)
    result = programs.result(
        *("finetune_lm", "--model", smollm2, "--text", tmp_path / "text", *EXACT, "--steps", 3),
        *("--context", 64, "--batch", 1, "--validation-tokens", 100, "--max-new-tokens", 0),
    )
    peer = Peer(smollm2)
    with torch.no_grad():
        expected = peer.text_loss(peer.encode(TEXT)[-100:], 64)
    assert result["initial_loss"] == pytest.approx(expected, abs=1e-4)
    assert result["validation_loss"] < result["initial_loss"] - 0.1
