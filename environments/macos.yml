# Libraries for Apple silicon, which `./dev release-check macos` links. hwloc is built from source.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - fmt=12.1
  - icu=78
  - spdlog=1.17
  - zlib=1.3
  - zstd=1.5
