layer_sources += files('contraction.cc', 'cpu.cc', 'join.cc', 'matmul.cc')
cuda_sources += files('cuda.cu')
