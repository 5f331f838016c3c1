import json
import zlib

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, load_model, save_file, save_model
from torch_geometric.nn import GATConv

from benchmarks.library import ROOT

TYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float8_e4m3fn float8_e5m2 float16"
TYPES += " bfloat16 float32 float64 complex64"


def raw(tensor):
    return tensor.flatten().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def test_every_type_survives_a_trip_through_cpp(programs, tmp_path):
    tensors = {name: (torch.rand(3, 5) * 9).to(getattr(torch, name)) for name in TYPES.split()}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.ones(2, 0), 'é "\\\n': torch.ones(1)}
    save_file(tensors, tmp_path / "in", {"note": "火"})
    assert (
        programs.run("hearth_weights_tool", "copy", tmp_path / "in", tmp_path / "out").returncode
        == 0
    )
    copied = load_file(tmp_path / "out")
    assert copied.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (copied[name].dtype, copied[name].shape) == (tensor.dtype, tensor.shape)
        assert raw(copied[name]) == raw(tensor)
    with safe_open(tmp_path / "out", "pt") as file:
        assert file.metadata() == {"note": "火"}


def test_pythons_fp4_and_its_scales_survive_too(programs, tmp_path):
    bits = torch.arange(6, dtype=torch.uint8).view(2, 3)
    types = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
    save_file({str(dtype): bits.clone().view(dtype) for dtype in types}, tmp_path / "in")
    done = programs.run("hearth_weights_tool", "copy", tmp_path / "in", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    copied = load_file(tmp_path / "out")
    for dtype in types:
        assert copied[str(dtype)].dtype == dtype
        assert copied[str(dtype)].view(torch.uint8).equal(bits)


def tied_model():
    model = torch.nn.Module()
    model.head = model.table = torch.nn.Parameter(torch.randn(3, 2))
    model.bias = torch.nn.Parameter(torch.randn(3))
    return model


@pytest.mark.parametrize("sharded", [False, True])
def test_tied_weights_go_from_python_to_cpp_and_back_to_load_model(programs, tmp_path, sharded):
    model = tied_model()
    if sharded:
        places = {name: f"model-{name}.safetensors" for name in ("table", "bias")}
        for name, file in places.items():
            save_file({name: model.state_dict()[name]}, tmp_path / file)
        index = {"metadata": {"total_size": 36}, "weight_map": places}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    else:
        save_model(model, str(tmp_path / "model.safetensors"))
    done = programs.run("hearth_weights_tool", "tied", tmp_path, tmp_path / "out")
    assert done.returncode == 0, done.stderr
    back = tied_model()
    load_model(back, tmp_path / "out", strict=True)
    torch.testing.assert_close(back.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_gat_weights_go_from_pyg_to_cpp_and_back(programs, tmp_path):
    conv = GATConv(6, 4, heads=3, edge_dim=2, residual=True)
    torch.nn.init.normal_(conv.bias)
    x, edges, edge_attr = torch.randn(20, 6), torch.randint(20, (2, 70)), torch.randn(70, 2)
    save_file({"x": x, "edges": edges, "edge_attr": edge_attr}, tmp_path / "inputs")
    save_file(conv.state_dict(), tmp_path / "python_weights")
    done = programs.run("hearth_weights_tool", "gat", tmp_path)
    assert done.returncode == 0, done.stderr
    outputs = load_file(tmp_path / "outputs")
    assert len(outputs) == 2
    for weights, output in outputs.items():
        conv.load_state_dict(load_file(tmp_path / weights))
        torch.testing.assert_close(output, conv(x, edges, edge_attr), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_checkpoint_is_as_the_manual_describes_it(version):
    path = ROOT / "tests" / "stored" / f"checkpoint-v{version}.safetensors"
    crc = 0
    for name, tensor in sorted(load_file(path).items()):
        label = " ".join(
            [name, "f" if tensor.is_floating_point() else "i", *map(str, tensor.shape)]
        )
        crc = zlib.crc32(f"{label}\n".encode() + raw(tensor), crc)
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"hearth.checkpoint": version, "hearth.crc32": str(crc)}
