# The header is all that is needed. Its CMake package would bring in TLS and compression.
meson.get_compiler('cpp').has_header('httplib.h', dependencies: json, required: true)

# The library is large, and optimising it would cost more to compile than it saves in a request.
http = static_library(
  'http',
  'http.cc',
  dependencies: [headers, json, threads],
  override_options: ['optimization=0'],
)

server = static_library(
  'server',
  'connection.cc',
  'document.cc',
  'metrics.cc',
  'queue.cc',
  'request.cc',
  'response.cc',
  'serve.cc',
  'service.cc',
  link_with: http,
  dependencies: [headers, json],
  override_options: unity + light,
)
