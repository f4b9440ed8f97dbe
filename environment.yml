# Everything that building, testing and linting Plait needs. tools/dev creates it.
name: plait
channels:
  - conda-forge
dependencies:
  - gxx_linux-64=15
  - meson=1.12
  - ninja=1
  - pkg-config=0.29
  - cmake=4
  - ccache=4
  - libabseil=20260526
  - spdlog=1.17
  - catch2=3.16
  - libhwy=1.4
  - onednn=3.13.*=threadpool_*
  - nlohmann_json=3.12
  - cli11=2.7
  - dlpack=1.3
  - libboost-headers=1.90
  - miniz=3.1
  - libonnx=1.22
  - libprotobuf=7
  - openmpi=5.0
  - patchelf=0
  - python=3.13
  - nanobind=2.12
  - meson-python=0.20
  - numpy=2
  - safetensors=0.7
  - clang-tools=22
  - clang-22=22
  - ruff=0.16
  - mypy=1.20
  - shellcheck=0.11
