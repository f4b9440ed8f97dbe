layer_sources += files('cpu.cc', 'source.cc')
cuda_sources += files('cuda.cu')
