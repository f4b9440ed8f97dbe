interpreter = import('python').find_installation(modules: 'nanobind', pure: false, required: get_option('python'))
if not interpreter.found()
  subdir_done()
endif

nanobind_folder = run_command(interpreter, '-c', 'import nanobind; print(*nanobind.__path__)', check: true).stdout().strip()
binding_sources = files(
  'arguments.cc',
  'arrays.cc',
  'batcher.cc',
  'calls.cc',
  'generator.cc',
  'graph.cc',
  'module.cc',
  'options.cc',
  'session.cc',
  'torch_loss.cc',
  'torch_transport.cc',
)

interpreters = [interpreter]
if get_option('older_python') != ''
  interpreters += import('python').find_installation(get_option('older_python'), pure: false)
endif

bindings = []
foreach host : interpreters
  # One module serves Python 3.12 and all later versions.
  stable_abi = host.language_version().version_compare('>=3.12')
  suffix = stable_abi ? '' : '-' + host.language_version()
  nanobind_headers = declare_dependency(
    compile_args: ['-isystem' + nanobind_folder / 'include', stable_abi ? '-DPy_LIMITED_API=0x030c0000' : []],
    dependencies: host.dependency(include_type: 'system'),
  )
  nanobind = static_library(
    'nanobind' + suffix,
    nanobind_folder / 'src/nb_combined.cpp',
    cpp_args: ['-isystem' + nanobind_folder / 'ext/robin_map/include', '-fno-strict-aliasing', '-w'],
    dependencies: nanobind_headers,
    gnu_symbol_visibility: 'hidden',
  )
  binding = static_library(
    'binding' + suffix,
    binding_sources,
    link_with: nanobind,
    dependencies: [headers, dlpack, nanobind_headers],
    gnu_symbol_visibility: 'hidden',
    override_options: unity,
  )
  bindings += {'host': host, 'library': binding, 'limited_api': stable_abi ? '3.12' : ''}
endforeach

write_operators = files('write_operators.py')
subdir('plait')
