layer_sources += files('cross_entropy.cc')
simd_sources += files('cpu.cc')
cuda_sources += files('cuda.cu')
