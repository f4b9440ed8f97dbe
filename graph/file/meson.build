layer_sources += files('fields.cc', 'file_name.cc', 'reader.cc', 'schema.cc', 'writer.cc')
