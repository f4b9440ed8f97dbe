layer_sources += files('rotary.cc')
simd_sources += files('cpu.cc')
cuda_sources += files('cuda.cu')
