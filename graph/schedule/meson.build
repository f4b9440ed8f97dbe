layer_sources += files('attachment.cc', 'schedule.cc', 'update_check.cc')
cuda_sources += files('update_check.cu')
