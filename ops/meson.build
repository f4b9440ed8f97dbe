# Each family of operators is a folder, and includes only the families before it. The family
# `my_op` has the public header my_op/my_op.h, and defines `RegisterMyOp`.
families = [
  'source',
  'cast',
  'reduce',
  'shape',
  'transfer',
  'elementwise',
  'statistics',
  'cumsum',
  'sort',
  'gather',
  'loop',
  'matmul',
  'conv',
  'quantize',
  'norm',
  'softmax',
  'attention',
  'rotary',
  'cache',
  'cross_entropy',
  'clip_loss',
  'optimiser',
  'dropout',
  'precision',
]

family_includes = []
family_declarations = []
family_calls = []
foreach family : families
  subdir(family)
  family_includes += f'#include "plait/ops/@family@/@family@.h"'
  register = 'Register'
  foreach word : family.split('_')
    register += word.substring(0, 1).to_upper() + word.substring(1)
  endforeach
  family_declarations += f'void @register@(Builtins& builtins);'
  family_calls += f'    @register@(builtins);'
endforeach

generated = {
  'INCLUDES': '\n'.join(family_includes),
  'DECLARATIONS': '\n'.join(family_declarations),
  'CALLS': '\n'.join(family_calls),
}
layer_sources += configure_file(input: 'builtin.cc.in', output: 'builtin.cc', configuration: generated)
configure_file(input: 'ops.h.in', output: 'ops.h', configuration: generated)
run_command('ln', '-sf', '-t', include_root / 'plait', meson.current_build_dir() / 'ops.h', check: true)
