layer_sources += files('emit.cc', 'reduce.cc')
simd_sources += files('cpu.cc')
cuda_sources += files('cuda.cu', 'cuda_ordered.cu')
