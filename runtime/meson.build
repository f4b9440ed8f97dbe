miniz = dependency('miniz', include_type: 'system')
implementation += miniz

foreach folder : ['base', 'io', 'kernel', 'cpu', 'tensor', 'plan', 'passes', 'exec', 'cuda', 'observe']
  subdir(folder)
endforeach
