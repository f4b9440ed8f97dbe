layer_sources += files('cpu.cc', 'sort.cc')
cuda_sources += files('cuda.cu')
