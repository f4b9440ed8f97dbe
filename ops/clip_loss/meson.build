layer_sources += files('clip_loss.cc', 'tiles.cc')
simd_sources += files('cpu.cc')
cuda_sources += files('cuda.cu', 'cuda_grad.cu')
