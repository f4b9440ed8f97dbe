# Asio and Beast are only headers, which come with no package file.
meson.get_compiler('cpp').has_header('boost/beast/version.hpp', dependencies: json, required: true)
http = static_library(
  'http',
  'http.cc',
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
  link_with: http,
  dependencies: [headers, json],
  override_options: unity + light,
)
