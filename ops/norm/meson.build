layer_sources += files('join.cc', 'norm.cc')
simd_sources += files('cpu.cc')
cuda_sources += files('cuda.cu', 'cuda_grad.cu')
