layer_sources += files('cpu.cc', 'cumsum.cc')
cuda_sources += files('cuda.cu')
