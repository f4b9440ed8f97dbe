layer_sources += files('dim.cc', 'dim_expr.cc', 'parse.cc')
