# The peer of `./dev bench sampling`. conda-forge has no pyg-lib for a newer PyTorch.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - pyg-lib=0.4
  - pytorch=2.7=cpu*
  - pytorch_geometric=2.7
