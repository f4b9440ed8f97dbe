fibers = dependency('boost', modules: 'context', include_type: 'system', required: false, disabler: true)

# Meson chooses a compiler by the suffix, so a C++ file includes the CUDA sources.
includes = '#include "plait/tests/emulator/shim.h"\n'
foreach source : cuda_sources
  includes += '#include "@0@"\n'.format(source.full_path())
endforeach
kernels_as_cpp = configure_file(
  input: 'kernels.cc.in',
  output: 'kernels.cc',
  configuration: {'INCLUDES': includes},
)

# Under the sanitizers, kernels take several times as long.
sanitize = ['-fsanitize=address,undefined', '-fno-sanitize-recover=all']
# See exception_state.cc.
spare_exception_state = '-D__cxa_get_globals=PlaitSpareExceptionState'
emulators = {}
# The plain GPUs are of sm_90, and the others of sm_86, so both forms of the tiled kernels are tested.
foreach name, flags : {'plain': ['-DPLAIT_EMULATE_WGMMA'], 'sanitized': sanitize}
  parts = []
  foreach part, sources : {
    'kernels': kernels_as_cpp,
    'machine': files(
      'cublas.cc',
      'cuda_devices.cc',
      'cuda_streams.cc',
      'exception_state.cc',
      'fibers.cc',
      'machine.cc',
      'matrices.cc',
      'memory.cc',
      'nccl.cc',
      'nvtx.cc',
      'tma.cc',
    ),
  }
    parts += static_library(
      name + '-' + part,
      sources,
      # Kernels view bytes as any type. A fiber's frames must stay on its own stack.
      cpp_args: flags + ['-fno-strict-aliasing', '--param=asan-use-after-return=0', spare_exception_state],
      dependencies: [headers, cuda_headers, fibers],
      override_options: unity + ['optimization=1'],
      build_by_default: false,
    )
  endforeach
  emulators += {
    name: declare_dependency(
      link_whole: parts + core,
      # Plait looks in the process for the driver, cuBLASLt and NCCL before it loads them.
      link_args: flags + '-rdynamic',
      dependencies: [implementation, fibers],
    ),
  }
endforeach

executable(
  'plait-plain-tests',
  files('../support/allocations.cc'),
  link_whole: suites + support,
  dependencies: [emulators['plain'], catch2],
)

executable(
  'plait-sanitized-tests',
  files('../support/allocations.cc'),
  link_whole: suites + support + static_library(
    'emulator-tests',
    'calls_test.cc',
    'faults_test.cc',
    'launches_test.cc',
    'matrices_test.cc',
    'mutations_test.cc',
    'processes_test.cc',
    'replay_test.cc',
    'rules_test.cc',
    cpp_args: sanitize,
    dependencies: [headers, cuda_headers, catch2],
    override_options: unity + ['optimization=0'],
  ),
  dependencies: [emulators['sanitized'], catch2],
)

# A program that preloads this library in place of the real one, as Python can, gets emulated GPUs.
shared_library('plait', soversion: soversion, build_rpath: ':'.join(part_folders), dependencies: emulators['plain'])
