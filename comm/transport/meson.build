layer_sources += files('request_list.cc')
if with_cuda
  layer_sources += files('communicators.cc', 'nccl.cc')
endif
