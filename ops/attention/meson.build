layer_sources += files('attention.cc', 'emit.cc', 'pattern.cc', 'stripes.cc')
simd_sources += files('cpu.cc', 'cpu_grad.cc')
cuda_sources += files('cuda.cu', 'cuda_grad.cu', 'cuda_mask.cu')
