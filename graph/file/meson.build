layer_sources += files('fields.cc', 'reader.cc', 'schema.cc', 'writer.cc')
