layer_sources += files('cpu.cc', 'gather.cc', 'scatter.cc')
cuda_sources += files('cuda.cu', 'cuda_scatter.cu')
