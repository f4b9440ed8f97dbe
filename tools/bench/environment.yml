# The programs that Plait is checked against. `tools/dev bench` and `tools/dev peers` create it.
name: plait-peers
channels:
  - conda-forge
dependencies:
  - geventhttpclient=2
  - huggingface_hub=1.32
  - onnx=1.20
  - onnxruntime=1.24
  - onnxruntime-cpp=1.24
  - onnxscript=0
  - python=3.12  # geventhttpclient, which tritonclient needs, has no newer build.
  - pytorch-cpu=2.10
  - safetensors=0.7
  - transformers=5.9
  - tritonclient=2.46
