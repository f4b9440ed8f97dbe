# The batcher is a unit of its own, so that it compiles beside the rest of the layer.
layers += static_library(
  'batch',
  'batcher.cc',
  'dispatcher.cc',
  'joined_run.cc',
  'planner.cc',
  'runner.cc',
  'stage_plans.cc',
  'stages.cc',
  dependencies: implementation,
  override_options: unity + light,
)
