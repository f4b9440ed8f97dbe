layer_sources += files('cpu.cc', 'gather.cc')
cuda_sources += files('cuda.cu', 'cuda_grad.cu')
