# The AMD compiler and runtime. `./dev build hip` uses them beside the CPU environment.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - hip-runtime-amd=6.3.3
  - rocm-device-libs=6.4.3
  - clangxx=20
  - clang-tools=20
  - lld=20
  - llvm-tools=20
  - gxx_linux-64=15
