layer_sources += files('optimiser.cc', 'steps.cc')
simd_sources += files('cpu.cc')
cuda_sources += files('cuda.cu')
