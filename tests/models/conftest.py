from pathlib import Path

import huggingface_hub
import pytest


def download(name, patterns):
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")


@pytest.fixture(scope="session")
def smollm2():
    return download("HuggingFaceTB/SmolLM2-135M", ["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    return download("openai-community/gpt2", ["tokenizer.json"])
