project(
  'plait',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.4',
  default_options: [
    'cpp_std=c++20',
    'cuda_std=c++20',
    'optimization=2',
    'debug=false',
    'b_ndebug=true',
    'warning_level=2',
    'libdir=lib',
  ],
)

fs = import('fs')
python = import('python').find_installation()
with_cuda = add_languages('cuda', native: false, required: get_option('cuda'))

add_project_arguments(
  # Designated initialisers leave fields at their defaults on purpose.
  '-Wno-missing-field-initializers',
  # A kernel fuses a multiply and an add only where it says so, so recomputed values repeat exactly.
  '-ffp-contract=off',
  # Abseil's status macros trigger this warning after an `if` with no braces.
  '-Wno-dangling-else',
  # Kernels are compiled for AVX-512, AVX2 and the baseline, and chosen at run time.
  '-DHWY_DISABLED_TARGETS=~(HWY_AVX3|HWY_AVX2|HWY_SSE2|HWY_NEON_WITHOUT_AES|HWY_EMU128|HWY_SCALAR)',
  language: 'cpp',
)

abseil_names = ['absl_cleanup', 'absl_function_ref', 'absl_status_macros', 'absl_statusor', 'absl_strings']
abseil = []
foreach name : abseil_names
  abseil += dependency(name, include_type: 'system')
endforeach
dlpack = dependency('dlpack', method: 'cmake', modules: 'dlpack::dlpack', include_type: 'system')
highway = dependency('libhwy', include_type: 'system')
json = dependency('nlohmann_json', include_type: 'system')
threads = dependency('threads')

# Sources include "plait/LAYER/...", as users of an installed Plait do. Links in the build folder
# give the source tree that shape.
include_root = meson.current_build_dir() / 'include'
run_command('mkdir', '-p', include_root / 'plait', check: true)
configure_file(
  output: 'config.h',
  configuration: {
    'PLAIT_CUDA': with_cuda.to_int(),
    'PLAIT_VERSION': '"@0@"'.format(meson.project_version()),
  },
)
linked = [meson.current_build_dir() / 'config.h']
foreach path : ['runtime', 'comm', 'graph', 'ops', 'tools', 'tests']
  linked += meson.current_source_dir() / path
endforeach
foreach header : ['c_api.h', 'custom.h', 'dlpack.h', 'plait.h']
  linked += meson.current_source_dir() / 'tools/api' / header
endforeach
run_command('ln', '-sf', '-t', include_root / 'plait', linked, check: true)
headers = declare_dependency(compile_args: '-I' + include_root, dependencies: abseil)

# Parsing the dependencies' headers takes longer than compiling most files, so each layer is one
# translation unit. Highway includes a SIMD source once for each instruction set, so those stay
# apart.
unity = ['unity=on', 'unity_size=1000']
# Code that runs seldom is optimised little, and never more than the rest of the build.
light = get_option('optimization') in ['0', 'g'] ? [] : ['optimization=1']
implementation = [headers, highway, json, threads]

cuda_headers = []
if with_cuda
  # cuBLASLt and NCCL are loaded when first needed, so the build takes only their headers.
  cudart = dependency('cuda', version: '>=13', static: true, include_type: 'system')
  cuda_headers = cudart.partial_dependency(compile_args: true)
  implementation += cuda_headers
endif

# What is loaded into other programs links this, and so needs no newer runtime than GCC 12's.
older_runtime = declare_dependency(
  link_whole: static_library('older-runtime', 'tools/package/older_runtime.cc', gnu_symbol_visibility: 'hidden'),
)

# The optional parts are libraries that Plait loads when they are first needed.
parts = []
part_folders = []

layers = []
simd_sources = []
cuda_sources = []
foreach layer : ['runtime', 'comm', 'graph', 'ops']
  layer_sources = []
  subdir(layer)
  layers += static_library(layer, layer_sources, dependencies: implementation, override_options: unity)
endforeach

subdir('ops/onnx')
finds_parts = []
foreach folder : part_folders
  finds_parts += '-Wl,-rpath,' + folder
endforeach

layers += static_library(
  'api',
  'tools/api/by_name.cc',
  'tools/api/c/batcher.cc',
  'tools/api/c/boundary.cc',
  'tools/api/c/generator.cc',
  'tools/api/c/graph.cc',
  'tools/api/c/machine.cc',
  'tools/api/c/run.cc',
  'tools/api/c/session.cc',
  'tools/api/checkpoint_places.cc',
  'tools/api/dlpack.cc',
  'tools/api/generator.cc',
  'tools/api/load.cc',
  'tools/api/models.cc',
  'tools/api/plait.cc',
  'tools/api/sampler.cc',
  dependencies: [headers, dlpack, json],
  override_options: unity,
)

core = static_library(
  'core',
  simd_sources,
  link_whole: layers,
  dependencies: implementation,
  override_options: ['unity=off'],
)

kernels = []
if with_cuda
  # As on the CPU, only an explicit fma is fused. Under werror, a spilled register is an error.
  nvcc_args = ['--expt-relaxed-constexpr', '--fmad=false', '-Xptxas=--warn-on-spills']
  nvcc_args += ['-Xcompiler=-Wno-missing-field-initializers', '--threads=0']
  if get_option('werror')
    nvcc_args += '-Xptxas=--warning-as-error'
  endif
  architectures = get_option('gpu_architectures')
  gencodes = []
  foreach sm : architectures
    # Only the code that is specific to sm_90 may use wgmma.
    gencodes += '-gencode=arch=compute_@0@,code=sm_@0@'.format(sm == '90' ? '90a' : sm)
  endforeach
  gencodes += '-gencode=arch=compute_@0@,code=compute_@0@'.format(architectures[-1])
  kernels = declare_dependency(
    link_whole: static_library(
      'kernels',
      cuda_sources,
      cuda_args: nvcc_args + gencodes,
      dependencies: headers.partial_dependency(compile_args: true),
      override_options: unity,
    ),
    dependencies: cudart,
  )

  # The report of counts traces this code, which has no wgmma. A change compiles only its own file.
  static_library(
    'kernels-sm90',
    cuda_sources,
    cuda_args: nvcc_args + '-gencode=arch=compute_90,code=sm_90',
    dependencies: headers.partial_dependency(compile_args: true),
    build_by_default: false,
  )
endif

libplait = static_library('plait', link_whole: core, dependencies: [implementation, kernels], link_language: 'cpp')
plait = declare_dependency(link_with: libplait, link_args: finds_parts, dependencies: [headers, dlpack, threads])
meson.override_dependency('plait', plait)

# A subproject is the library alone, and needs none of the programs' dependencies.
if not meson.is_subproject()
  subdir('tools')
  command_line = executable('plait', link_whole: cli, link_depends: parts, dependencies: plait, link_language: 'cpp')
  subdir('tools/package')
  subdir('tools/python')
  subdir('examples')
  subdir('tests')
  # ThreadSanitizer needs only the suites that start threads, and compiling the others takes long.
  threaded = []
  foreach suite : suites
    if suite.name() in ['runtime-tests', 'api-tests', 'comm-tests', 'graph-tests']
      threaded += suite
    endif
  endforeach
  executable(
    'plait-thread-tests',
    'tests/support/allocations.cc',
    link_whole: threaded + support,
    dependencies: [plait, catch2, highway],
    link_language: 'cpp',
    build_by_default: false,
  )
  if with_cuda
    executable('plait-emulated', link_whole: cli, build_rpath: ':'.join(part_folders), dependencies: emulators['plain'])
    executable('plait-bench-emulated', link_whole: bench, dependencies: [timing, emulators['plain']])
    executable('plait-record', 'tests/emulator/record.cc', dependencies: [timing, emulators['plain']], override_options: ['optimization=0'])
  endif
endif
