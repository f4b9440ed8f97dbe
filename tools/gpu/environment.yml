# What the emulated GPUs and the report of counts need besides the CUDA Toolkit.
name: plait-gpu
channels:
  - conda-forge
dependencies:
  - libboost-devel=1.90
  - cuda-cuobjdump=13
  - cuda-nvdisasm=13
