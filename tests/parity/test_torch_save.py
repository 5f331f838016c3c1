import json
import os
import zipfile
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file


def assert_reads(programs, path, expected):
    out = path.parent / "converted"
    done = programs.run("hearth_weights_tool", "convert", path, out)
    assert done.returncode == 0, done.stderr
    expected = {
        name: tensor.detach().resolve_conj().resolve_neg() for name, tensor in expected.items()
    }
    torch.testing.assert_close(load_file(out), expected, rtol=0, atol=0)


def refusal(programs, path):
    message = programs.error("hearth_weights_tool", "convert", path, path.parent / "converted")
    assert message.startswith(f"{path}: ")
    return message


def repack(path, record, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    (name,) = (name for name in records if name.endswith(record))
    changed = change(records[name])
    assert changed != records[name]
    with zipfile.ZipFile(path, "w", compression) as archive:
        for key, content in (records | {name: changed}).items():
            archive.writestr(key, content)


def test_a_modules_state_dict(programs, tmp_path):
    # With this many tensors, the pickle's memo needs more than one byte.
    layers = [kind(3, 3) for kind in (torch.nn.Linear, torch.nn.BatchNorm1d) * 10]
    state = torch.nn.Sequential(*layers).bfloat16().state_dict()
    torch.save(state, tmp_path / "model.pt")
    assert_reads(programs, tmp_path / "model.pt", state)


def test_parameters_views_and_types(programs, tmp_path):
    base = torch.randn(4, 6)
    marked, marked_parameter = torch.randn(2), torch.nn.Parameter(torch.randn(2))
    marked.note = marked_parameter.note = "an attribute"
    tensors = {
        "base": base,
        "tied": base,
        "rows": base[2:],
        "transposed": base.t(),
        "strided": base[1:, ::2],
        "expanded": base[3].expand(5, 6),
        "long_stride": base.as_strided((1, 2), (2**33, 1)),
        "scalar": base[1, 1],
        "empty": torch.ones(2, 0),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "negative": torch.randn(3, dtype=torch.complex64).conj().imag,
        "parameter": torch.nn.Parameter(base[1]),
        "marked": marked,
        "marked_parameter": marked_parameter,
    }
    for name in ("bool", "uint8", "int64", "uint16", "float16", "float64", "float8_e4m3fn"):
        tensors[name] = (base.abs() * 9).to(getattr(torch, name))[1:]
    torch.save(tensors, tmp_path / "tensors.pt")
    assert_reads(programs, tmp_path / "tensors.pt", tensors)


def test_a_file_from_a_gpu_that_was_compressed(programs, tmp_path):
    state = OrderedDict(weight=torch.randn(50).round())
    path = tmp_path / "gpu.pt"
    torch.save(state, path)
    repack(
        path,
        "data.pkl",
        lambda pickle: pickle.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:1"),
        zipfile.ZIP_DEFLATED,
    )
    assert_reads(programs, path, state)


@pytest.mark.parametrize("sharded", [False, True])
def test_load_weights_finds_pytorch_model_bin(programs, tmp_path, sharded):
    state = {"head": torch.randn(2, 3).t(), "bias": torch.randn(3).bfloat16()}
    if sharded:
        places = {name: f"pytorch_model-{name}.bin" for name in state}
        for name, file in places.items():
            torch.save({name: state[name]}, tmp_path / file)
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    else:
        torch.save(state, tmp_path / "pytorch_model.bin")
    done = programs.run("hearth_weights_tool", "tied", tmp_path, tmp_path / "out")
    assert done.returncode == 0, done.stderr
    loaded = load_file(tmp_path / "out")
    assert all(loaded[name].equal(tensor.float()) for name, tensor in state.items())


def test_other_files_are_refused_with_what_to_do(programs, tmp_path):
    model = torch.nn.Linear(2, 2)
    state = model.state_dict()
    optimizer = torch.optim.Adam(model.parameters()).state_dict()
    path = tmp_path / "file.pt"
    for content, options, cause in [
        (model, {}, 'Linear", which only its Python code can rebuild; save model.state_dict()'),
        ({"seed": 2**100, "optimizer": optimizer, "model": state}, {}, 'load(FILE)["model"]'),
        (torch.ones(2), {}, "one tensor without a name"),
        ({"a": torch.eye(2).to_sparse()}, {}, '"a" is not a dense tensor'),
        (state, {"_use_new_zipfile_serialization": False}, "legacy format"),
        (state, {"pickle_protocol": 4}, "pickle_protocol=4"),
    ]:
        torch.save(content, path, **options)
        assert cause in refusal(programs, path)
    torch.save(state, path)
    path.write_bytes(path.read_bytes()[:-100])
    assert "cut short" in refusal(programs, path)


def test_no_code_runs(programs, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"weight": MakesFolder()}, tmp_path / "code.pt")
    assert "mkdir" in refusal(programs, tmp_path / "code.pt")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("record", "old", "new"),
    [
        ("data.pkl", b"K\x07K\x0b", b"K\x08K\x0b"),
        ("data.pkl", b"K\x0bK\x01", b"\x8a\x08" + (2**62).to_bytes(8, "little") + b"K\x01"),
        ("data.pkl", b"QK\x00", b"QK\x01"),
        ("data/0", bytes(77 * 4), bytes(76 * 4)),
    ],
    ids=["size", "stride", "offset", "storage"],
)
def test_a_tensor_may_not_reach_past_its_storage(programs, tmp_path, record, old, new):
    path = tmp_path / "file.pt"
    torch.save({"weight": torch.zeros(7, 11)}, path)
    repack(path, record, lambda content: content.replace(old, new))
    assert "reaches past its storage" in refusal(programs, path)
