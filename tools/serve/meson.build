cpp = meson.get_compiler('cpp')
# Asio and Beast are only headers, which come with no package file.
cpp.has_header('boost/beast/version.hpp', dependencies: json, required: true)
# GCC is wrong about the linkage of a coroutine's frame in a unity build, and about Asio's allocator.
coroutines = cpp.get_supported_arguments('-Wno-subobject-linkage', '-Wno-mismatched-new-delete')

http = static_library(
  'http',
  'http.cc',
  cpp_args: coroutines,
  dependencies: [headers, json, threads],
  override_options: light,
)

server = static_library(
  'server',
  'admission.cc',
  'document.cc',
  'elements.cc',
  'generate.cc',
  'infer.cc',
  'memory.cc',
  'metrics.cc',
  'model.cc',
  'refusal.cc',
  'request.cc',
  'response.cc',
  'serve.cc',
  'service.cc',
  cpp_args: coroutines,
  link_with: http,
  dependencies: [headers, json],
  override_options: unity + light,
)
