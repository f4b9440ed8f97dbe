# A model is translated only once, so the importer is optimised little.
layers += static_library(
  'onnx',
  'activation_rules.cc',
  'attention_rules.cc',
  'control_rules.cc',
  'conv_rules.cc',
  'doubles.cc',
  'einsum.cc',
  'export.cc',
  'fractions.cc',
  'import.cc',
  'index_rules.cc',
  'initializers.cc',
  'layer_rules.cc',
  'math_rules.cc',
  'obstacles.cc',
  'operations.cc',
  'packed.cc',
  'param_roles.cc',
  'projections.cc',
  'quantize_rules.cc',
  'reduce_rules.cc',
  'resize_rules.cc',
  'rules.cc',
  'sequence_rules.cc',
  'shape_rules.cc',
  'subgraphs.cc',
  'support.cc',
  'tensors.cc',
  'translate.cc',
  'value.cc',
  dependencies: headers,
  override_options: unity + light,
)

onnx = dependency('ONNX', method: 'cmake', modules: 'ONNX::onnx_proto', include_type: 'system', required: get_option('onnx'))
protobuf = dependency('protobuf', include_type: 'system', required: get_option('onnx'))
patchelf = find_program('patchelf', version: '>=0.18', required: get_option('onnx'))
if onnx.found() and protobuf.found() and patchelf.found()
  parser = shared_module(
    'onnx-parser',
    'protobuf.cc',
    # A sanitizer would change the layout of the packaged protobuf's messages.
    cpp_args: '-fno-sanitize=all',
    dependencies: [headers, older_runtime, onnx, protobuf],
    gnu_symbol_visibility: 'hidden',
    override_options: light,
  )
  # Many hosts have an ONNX or a protobuf of another version.
  parts += custom_target(
    input: ['../../tools/package/isolate.py', parser],
    output: ['libplait-onnx.so', 'libplait-onnx_proto.so', 'libplait-protobuf.so'],
    command: [python, '@INPUT@', '@OUTPUT0@', 'onnx_proto', 'protobuf'],
    install: not meson.is_subproject(),
    install_dir: get_option('libdir'),
    install_tag: 'runtime',
  )[0]
  part_folders += meson.current_build_dir()
endif
