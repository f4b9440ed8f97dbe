layer_sources += files('softmax.cc')
simd_sources += files('cpu.cc')
cuda_sources += files('cuda.cu')
