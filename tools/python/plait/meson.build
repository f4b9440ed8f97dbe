# The build's copy of this folder is the package, ready to import.
package = []
foreach source : [
  '__init__.py',
  '_arrays.py',
  '_indexing.py',
  '_reporting.py',
  '_torch_transport.py',
  'generator.py',
  'graph.py',
  'inference_session.py',
  'plan.py',
  'py.typed',
  'session.py',
  'torch.py',
  'var.py',
]
  package += fs.copyfile(source)
endforeach

core_module = interpreter.extension_module(
  '_core',
  link_whole: binding,
  link_with: shared,
  dependencies: [headers, older_runtime],
  link_language: 'cpp',
  limited_api: stable_abi ? '3.12' : '',
)

package += custom_target(
  input: core_module,
  output: '_core.pyi',
  command: [interpreter, '-m', 'nanobind.stubgen', '--quiet', '--import', '@OUTDIR@', '--module', '_core', '--output-file', '@OUTPUT@'],
)
package += custom_target(
  output: ['operators.py', 'operators.pyi'],
  command: [interpreter, write_operators, command_line, '@OUTPUT@'],
)

alias_target('python', package, parts)
