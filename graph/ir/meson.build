layer_sources += files(
  'attribute.cc',
  'attribute_json.cc',
  'copy.cc',
  'core_operators.cc',
  'dims.cc',
  'graph.cc',
  'lowering.cc',
  'operator.cc',
  'program.cc',
  'registry.cc',
  'shape_rule.cc',
  'sharding_rule.cc',
)
