examples = {'minilm/minilm.cc': [], 'sequence_parallel.cc': [], 'tutorial.cc': []}
if mpi.found()
  examples += {'processes.cc': mpi}
endif

foreach source, needs : examples
  executable(
    'example-' + fs.stem(source),
    source,
    dependencies: [plait, needs],
    link_language: 'cpp',
    override_options: ['optimization=0'],
  )
endforeach
