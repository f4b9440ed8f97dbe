layer_sources += files('contraction.cc', 'cpu.cc', 'join.cc', 'matmul.cc', 'packed.cc')
cuda_sources += files('cuda.cu')
