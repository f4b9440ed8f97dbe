layer_sources += files('schedule.cc', 'update_check.cc')
cuda_sources += files('update_check.cu')
