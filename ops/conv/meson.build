layer_sources += files('conv.cc', 'emit.cc', 'geometry.cc', 'halo.cc', 'join.cc', 'pool.cc')
simd_sources += files('cpu.cc', 'winograd.cc')
cuda_sources += files('cuda.cu')
