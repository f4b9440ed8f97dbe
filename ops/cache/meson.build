layer_sources += files('append.cc', 'cpu.cc', 'decoder.cc', 'fixed_window.cc', 'last_token.cc')
cuda_sources += files('cuda.cu')
