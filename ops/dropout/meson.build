layer_sources += files('dropout.cc')
simd_sources += files('cpu.cc')
cuda_sources += files('cuda.cu')
