layer_sources += files('pack.cc', 'pass.cc', 'quantize.cc')
simd_sources += files('choose.cc', 'cpu.cc', 'strips.cc')
cuda_sources += files('cuda.cu')
