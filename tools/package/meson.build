# This file defines what `meson install` installs, besides the optional parts and Python's package.
soversion = meson.project_version().split('.')[0]

meson.add_install_script(python, files('headers.py'), include_root, get_option('includedir'), install_tag: 'devel')

# A change to a public header rebuilds `core`, and so renews the list.
exports = custom_target(
  input: ['exports.py', 'headers.py'],
  output: 'exports.map',
  command: [python, '@INPUT0@', include_root],
  depends: core,
  capture: true,
)

shared = shared_library(
  'plait',
  link_whole: core,
  dependencies: [implementation, kernels, older_runtime],
  link_args: '-Wl,--version-script=' + exports.full_path(),
  link_depends: exports,
  link_language: 'cpp',
  version: meson.project_version(),
  soversion: soversion,
  install: true,
  build_rpath: ':'.join(part_folders),
  install_rpath: '$ORIGIN',  # The optional parts are beside it.
)

# Unlike the build's own, the installed command has no second copy of the engine.
installed_command = executable(
  'plait',
  link_whole: cli,
  link_with: shared,
  link_depends: parts,
  dependencies: [headers, older_runtime, threads],
  link_language: 'cpp',
  install: true,
  install_rpath: '$ORIGIN/../' + get_option('libdir'),
)

alias_target('installable', installed_command)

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
  configure_file(input: name + '.in', output: name, configuration: settings, install_dir: libdir / folder, install_tag: 'devel')
endforeach
