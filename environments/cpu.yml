# Everything that `./dev test`, `./dev bench` and `./dev lint` need.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - pytorch_geometric=2.7
  - gxx_linux-64=15
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - libhwloc=2.15
  - spdlog=1.17
  - nlohmann_json=3.12
  - cli11=2.7
  - zstd=1.5
  - safetensors=0.7
  - matplotlib-base=3.11
  - gtest=1.18
  - libboost-devel=1.91
  - pytest=9.1
  - clang-tools=22.1
  - clang-22 # for the builtin headers that clang-tidy needs, and with the next for fuzzing
  - compiler-rt22
  - ruff=0.16
  - mypy=1.20
  - shellcheck=0.11
