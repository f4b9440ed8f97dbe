layer_sources += files('elementwise.cc', 'join.cc', 'patterns.cc')
simd_sources += files('cpu.cc')
cuda_sources += files('cuda.cu')
operator_headers += ['ops/elementwise/function.h', 'ops/elementwise/functions.inc']
