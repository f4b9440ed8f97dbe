layer_sources = files(
  'collectives.cc',
  'distribution.cc',
  'mesh.cc',
  'placement.cc',
  'redistribute.cc',
)
