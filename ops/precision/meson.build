layer_sources += files('autocast.cc', 'precision.cc', 'scale_losses.cc')
simd_sources += files('cpu.cc')
cuda_sources += files('cuda.cu')
