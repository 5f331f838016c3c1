"""Uses an installed package. tools/check_python_package.sh runs this outside the checkout."""

import sys
from importlib.metadata import version
from pathlib import Path

import torch
from torch_geometric.nn import GAT

import hearth

assert hearth.__version__ == version("hearth-torch")
mapped = [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
(library,) = {Path(name) for name in mapped if "libhearth" in name}
assert library.is_relative_to(Path(sys.prefix).resolve())
assert library.with_name("py.typed").exists()

model, arguments = GAT(6, 8, num_layers=2), (torch.randn(30, 6), torch.randint(30, (2, 90)))
expected = model(*arguments)
hearth.patch(model)
with hearth.record_paths() as reports:
    torch.testing.assert_close(model(*arguments), expected)
assert ("gat_aggregate", "cpu") in [report[:2] for report in reports]
