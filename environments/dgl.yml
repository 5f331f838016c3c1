# The peer of `./dev bench dgl`. DGL has no build for a newer PyTorch.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - dgl=2.3
  - pytorch=2.3=cpu*
  - torchdata<0.10
  - pandas
  - pydantic
  - pyyaml
