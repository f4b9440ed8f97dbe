layer_sources += files('cpu.cc', 'pack.cc', 'quantize.cc')
simd_sources += files('strips.cc')
cuda_sources += files('cuda.cu')
