# Builds the libraries against a CUDA LibTorch. Needs no GPU.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.10.0=cuda130_mkl*
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvrtc-dev
  - cuda-nvtx-dev
  - cuda-cuobjdump
  - cuda-nvdisasm
  - libcublas-dev
  - libcusparse-dev
  - libcusolver-dev
  - gxx_linux-64=14
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - libhwloc
  - fmt
  - spdlog
  - nlohmann_json
  - cli11
  - zlib
  - zstd
  - icu
  - fast_float
