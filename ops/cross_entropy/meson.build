layer_sources += files('class_loss.cc', 'cross_entropy.cc', 'linear.cc', 'pattern.cc')
simd_sources += files('cpu.cc')
cuda_sources += files('cuda.cu')
