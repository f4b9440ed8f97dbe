foreach folder : ['sharding', 'collectives', 'transport', 'process']
  subdir(folder)
endforeach

mpi = dependency('ompi-c', 'mpich', include_type: 'system', required: get_option('mpi'))
if mpi.found()
  parts += shared_module(
    'plait-mpi',
    'transport/mpi.cc',
    dependencies: [headers.partial_dependency(compile_args: true), mpi, older_runtime],
    gnu_symbol_visibility: 'hidden',
    install: not meson.is_subproject(),
  )
  part_folders += meson.current_build_dir()
endif
