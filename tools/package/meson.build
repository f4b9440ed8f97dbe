# What `meson install` installs, besides the command line.
soversion = meson.project_version().split('.')[0]

# The public headers, and those that they or a custom kernel include.
installed = files('../api/c_api.h', '../api/custom.h', '../api/plait.h')
install_headers(config_header, ops_header, installed, subdir: 'plait')
foreach header : fs.read('headers.txt').split() + operator_headers
  installed += files(meson.project_source_root() / header)
  install_headers(installed[-1], subdir: 'plait' / fs.parent(header))
endforeach

exports = custom_target(
  input: ['exports.py', installed],
  output: 'exports.map',
  command: [import('python').find_installation(), '@INPUT@'],
  capture: true,
)

shared = shared_library(
  'plait',
  link_whole: core,
  dependencies: [implementation, kernels],
  link_args: '-Wl,--version-script=' + exports.full_path(),
  link_depends: exports,
  link_language: 'cpp',
  version: meson.project_version(),
  soversion: soversion,
  install: true,
  install_rpath: '$ORIGIN',  # For the optional parts.
)

alias_target('installable', shared, command_line, parts)

abseil_flags = run_command('pkg-config', '--libs-only-l', abseil_names, check: true).stdout().strip()
libdir = get_option('libdir')
settings = {
  'VERSION': meson.project_version(),
  'SOVERSION': soversion,
  'LIBDIR': libdir,
  'INCLUDEDIR': get_option('includedir'),
  'TO_PREFIX_FROM_PKGCONFIG': fs.relative_to('/', '/' / libdir / 'pkgconfig'),
  'TO_INCLUDEDIR_FROM_LIBDIR': fs.relative_to('/' / get_option('includedir'), '/' / libdir),
  'ABSEIL_FLAGS': abseil_flags,
}
foreach name, folder : {
  'plait.pc': 'pkgconfig',
  'plait-c.pc': 'pkgconfig',
  'PlaitConfig.cmake': 'cmake/Plait',
  'PlaitConfigVersion.cmake': 'cmake/Plait',
}
  configure_file(input: name + '.in', output: name, configuration: settings, install_dir: libdir / folder)
endforeach
