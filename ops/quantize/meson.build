layer_sources += files('cpu.cc', 'pack.cc', 'pass.cc', 'quantize.cc')
simd_sources += files('choose.cc', 'strips.cc')
cuda_sources += files('cuda.cu')
