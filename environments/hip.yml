# The AMD compiler and runtime. `./dev build hip` uses them beside the CPU environment.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - hip-runtime-amd=6.3.3
  - rocm-device-libs=6.4.3
  - clangxx=19
  - clang-tools=19
  - lld=19
  - llvm-tools=19
  - gxx_linux-64=15
