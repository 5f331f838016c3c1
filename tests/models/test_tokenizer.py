import json
import random
import re
import unicodedata
from pathlib import Path

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from benchmarks.library import BUILD_DIR

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN = LLAMA3.replace("{1,3}", "")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
MISTRAL = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

ADDED = [
    AddedToken("<s>", special=True),
    AddedToken("</s>", special=True, rstrip=True),
    AddedToken("<mask>", special=True, lstrip=True),
    AddedToken("<s>>", normalized=False),
    AddedToken("cat", single_word=True),
    AddedToken("ne\u0301e", normalized=True),
    AddedToken("火 e\u0301", normalized=False, lstrip=True, rstrip=True),
    AddedToken("\t\t"),
]
FRAGMENTS = [
    *" \t\n\r\v\f\0\x1c\x85\xa0\u1680\u180e\u2003\u200b\u200d\u2028\u202f\u3000\ufeff",
    *["  ", "    ", "\r\n", "\n\n", " \n ", "'", "'s", "'S", "'LL", "'Re", "'\u017f", "'ß", "'ẗ"],
    *["the", " the", "The", "HTTPServer", "ǅ", "née", "e\u0301", "\u0323\u0307", "\u212b", "_"],
    *["\u1112\u1161\u11ab", "한", "日本語", "हिन्दी", "привет", "👩\u200d👧", "\ufffd", "...", "/"],
    *["0", "12345", "٣٤", "²", "½", "Ⅷ", "<", "<s", "<|endoftext|>", "<|im_start|>"],
    # A letter and a digit of Unicode 17, and a pair and a mark that NFC has known since 13 and 10.
    *["\U00010940", "\U00011de0", "\U00011935\U00011930", "\u1df6\u0323"],
    "\u0295The",  # Unicode 17 changed the first letter's category.
    *(token.content for token in ADDED),
]


def icu_knows_unicode_17():
    folder = re.search(
        r"^ICU_INCLUDE_DIR:\w+=(.*)", (BUILD_DIR / "CMakeCache.txt").read_text(), re.M
    )
    header = Path(folder[1], "unicode/uchar.h").read_text()
    return int(re.search(r'#define U_UNICODE_VERSION "(\d+)', header)[1]) >= 17


def random_texts(count, seed):
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.8:
            return rng.choice(FRAGMENTS)
        ranges = [(0x20, 0x7F), (0, 0x800), (0x800, 0xD800), (0xE000, 0x20000), (0x20000, 0x110000)]
        return chr(rng.randrange(*rng.choice(ranges)))

    texts = ["".join(fragment() for _ in range(rng.randrange(40))) for _ in range(count)]
    if icu_knows_unicode_17():
        return texts
    # An older ICU takes later letters and digits for unassigned, so keep to those that all know.
    category = unicodedata.ucd_3_2_0.category
    return ["".join(c for c in text if category(c) != "Cn") for text in texts]


def byte_level(*steps, use_regex=False, add_prefix_space=False):
    last = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)
    return pre_tokenizers.Sequence([*steps, last]) if steps else last


def split(pattern, behavior="isolated", invert=False):
    return pre_tokenizers.Split(Regex(pattern), behavior, invert)


def train(pre_tokenizer, normalizer=None, template=None, every_byte=True, **options):
    """Returns the file's content. It learns across words, so that a wrong cut changes the ids."""
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = byte_level()
    trainer = trainers.BpeTrainer(
        vocab_size=3000,
        special_tokens=["<unk>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        limit_alphabet=256,
        show_progress=False,
    )
    if not every_byte:
        trainer.initial_alphabet, trainer.limit_alphabet = [], 100
    tokenizer.train_from_iterator(random_texts(500, seed=0), trainer)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    tokenizer.normalizer = normalizer
    tokenizer.add_tokens(ADDED)
    if template:
        ids = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
        around = processors.TemplateProcessing(single=template, special_tokens=ids)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), around])
    return json.loads(tokenizer.to_str())


def llama3():
    content = train(byte_level(split(LLAMA3)), template="<s> $A", ignore_merges=True)
    del content["model"]["merges"][::5]  # Some tokens can then be reached only as whole words.
    return content


def gpt2():
    content = train(byte_level(use_regex=True))
    content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    del content["model"]["type"], content["pre_tokenizer"]["use_regex"]
    return content


KINDS = {
    "gpt2": gpt2,
    "llama3": llama3,
    "qwen": lambda: train(byte_level(split(QWEN)), normalizers.NFC()),
    "mistral": lambda: train(byte_level(split(MISTRAL)), template="<s> $A </s>"),
    "missing_bytes": lambda: train(
        byte_level(pre_tokenizers.Digits(individual_digits=True), use_regex=True), every_byte=False
    ),
    "prefix_space_and_unk": lambda: train(
        byte_level(pre_tokenizers.Digits(), use_regex=True, add_prefix_space=True),
        every_byte=False,
        unk_token="<unk>",
    ),
    "removed_and_fused_unk": lambda: train(
        byte_level(pre_tokenizers.Split("...", "removed"), split(r"^.|\D+$|\d+", "removed", True)),
        every_byte=False,
        unk_token="<unk>",
        fuse_unk=True,
    ),
}


def save(content, folder):
    (folder / "tokenizer.json").write_text(json.dumps(content))
    return folder


def assert_same_as_tokenizers(programs, folder, texts):
    peer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    size = peer.get_vocab_size()
    ids = [peer.encode(text, add_special_tokens=False).ids for text in texts]
    rng = random.Random(2)
    noise = [[rng.randrange(rng.choice([300, size + 20])) for _ in range(20)] for _ in range(200)]
    request = json.dumps({"texts": texts, "ids": ids + noise})
    done = programs.run("hearth_tokenizer_tool", folder, input=request)
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout)
    assert answer["size"] == size
    for i, text in enumerate(texts):
        assert answer["ids"][i] == ids[i], ascii(text[:200])
        assert answer["with_special"][i] == peer.encode(text).ids
    for i, sequence in enumerate(ids + noise):
        assert answer["decoded"][i] == peer.decode(sequence, skip_special_tokens=False)
        assert answer["without_special"][i] == peer.decode(sequence, skip_special_tokens=True)
    assert answer["streamed"] == answer["decoded"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_equals_tokenizers(programs, tmp_path, kind):
    assert_same_as_tokenizers(programs, save(KINDS[kind](), tmp_path), random_texts(1000, seed=1))


@pytest.mark.parametrize("model", ["smollm2", "gpt2_tokenizer"])
def test_published_files_equal_tokenizers(programs, request, model):
    assert_same_as_tokenizers(programs, request.getfixturevalue(model), random_texts(1000, seed=1))


def test_very_long_runs(programs, tmp_path):
    folder = save(KINDS["mistral"](), tmp_path)
    text = "".join(run * 200_000 for run in (" ", "the", "\n", "."))
    (folder / "text").write_text(text)
    ids = programs.result("hearth", "tokenize", "--model", folder, folder / "text")["ids"]
    peer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert ids == peer.encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="module")
def plain():
    return llama3()


def test_the_command_keeps_line_ends_unless_told(programs, tmp_path, plain):
    peer = Tokenizer.from_str(json.dumps(plain))
    text = "The née\r\n12345\r\n"
    (tmp_path / "text").write_bytes(text.encode("utf-16"))
    command = ("hearth", "tokenize", "--model", save(plain, tmp_path), tmp_path / "text")
    done = programs.run(*command)
    assert list(map(int, done.stdout.split())) == peer.encode(text, add_special_tokens=False).ids
    assert "CRLF" in done.stderr
    with_lf = peer.encode(text.replace("\r", ""), add_special_tokens=False).ids
    assert programs.result(*command, "--crlf-as-lf") == {"tokens": len(with_lf), "ids": with_lf}
    assert (
        programs.result(*command[:-1], "/dev/stdin", input=text.replace("\r", ""))["ids"] == with_lf
    )


def split_on(pattern, behavior="Isolated"):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior}


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("model", {"type": "Unigram"}, "Unigram"),
        ("model", {"type": "WordPiece"}, "WordPiece"),
        ("model", {"byte_fallback": True}, "byte_fallback"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("model", {"end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
        ("model", {"merges": ["a 火"]}, '"火", which the vocabulary lacks'),
        ("model", {"vocab": {"a": -1}}, "-1 is not a valid token id"),
        ("normalizer", {"type": "NFKC"}, "NFKC"),
        ("pre_tokenizer", {"type": "Metaspace"}, "Metaspace"),
        ("pre_tokenizer", split_on("a"), "without the ByteLevel"),
        ("pre_tokenizer", split_on("a", "Contiguous"), "Contiguous"),
        ("pre_tokenizer", split_on(r"\w+"), r"syntax \w"),
        ("pre_tokenizer", split_on(r"\p{N}{1,3}+"), "syntax }+"),
        ("pre_tokenizer", {"type": "Digits"}, "'individual_digits' not found"),
        ("post_processor", {"type": "BertProcessing"}, "BertProcessing"),
        ("decoder", {"type": "ByteFallback"}, "ByteFallback"),
    ],
)
def test_other_kinds_are_refused_by_name(programs, tmp_path, plain, part, change, cause):
    save(plain | {part: (plain[part] or {}) | change}, tmp_path)
    message = programs.error("hearth", "tokenize", "--model", tmp_path, __file__)
    assert f"{tmp_path / 'tokenizer.json'}: " in message
    assert cause in message
