layer_sources += files('elementwise.cc', 'join.cc', 'patterns.cc')
simd_sources += files('cpu.cc')
cuda_sources += files('cuda.cu')
