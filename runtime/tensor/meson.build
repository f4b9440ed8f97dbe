layer_sources += files(
  'npy.cc',
  'npz.cc',
  'safetensors.cc',
  'tensor.cc',
  'tensor_file.cc',
  'tensor_writer.cc',
  'weight_memory.cc',
)
