# The build's copy of this folder is the package, ready to import.
package = []
installed = {'install': true, 'install_dir': interpreter.get_install_dir(subdir: 'plait'), 'install_tag': 'python-runtime'}
foreach source : [
  '__init__.py',
  '__main__.py',
  '_arrays.py',
  '_indexing.py',
  '_reporting.py',
  '_torch_transport.py',
  'batcher.py',
  'generator.py',
  'graph.py',
  'inference_session.py',
  'placement.py',
  'plan.py',
  'py.typed',
  'session.py',
  'torch.py',
  'var.py',
]
  package += fs.copyfile(source, kwargs: installed)
endforeach

modules = []
foreach binding : bindings
  modules += binding['host'].extension_module(
    '_core',
    link_whole: binding['library'],
    link_with: shared,
    dependencies: [headers, older_runtime],
    link_language: 'cpp',
    limited_api: binding['limited_api'],
    install_rpath: get_option('prefix') / get_option('libdir'),
    kwargs: installed,
  )
endforeach

package += custom_target(
  input: modules[0],
  output: '_core.pyi',
  command: [interpreter, '-m', 'nanobind.stubgen', '--quiet', '--import', '@OUTDIR@', '--module', '_core', '--output-file', '@OUTPUT@'],
  kwargs: installed,
)
package += custom_target(
  output: ['operators.py', 'operators.pyi'],
  command: [interpreter, write_operators, command_line, '@OUTPUT@'],
  kwargs: installed,
)

alias_target('python', package, modules, command_line)
