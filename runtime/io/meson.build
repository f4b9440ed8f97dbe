layer_sources += files(
  'file.cc',
  'held_signals.cc',
  'json.cc',
  'read_files.cc',
  'wrong_file_type.cc',
)
