# Doxygen, for `./dev docs`.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - doxygen=1.18
