cli11 = dependency('CLI11', include_type: 'system')
# Only the headers are used, since the packaged library needs a newer libstdc++ than many hosts have.
meson.get_compiler('cpp').has_header('spdlog/logger.h', dependencies: json, required: true)
spdlog = declare_dependency(compile_args: ['-DSPDLOG_FMT_EXTERNAL', '-DFMT_HEADER_ONLY'])

# The parser runs once, and optimising it would double its compile time.
cli_options = static_library(
  'cli-options',
  'options.cc',
  dependencies: [headers, cli11],
  override_options: ['optimization=0'],
)

cli = static_library(
  'cli',
  'batches.cc',
  'check.cc',
  'checkpoints.cc',
  'commands.cc',
  'dataset.cc',
  'destinations.cc',
  'exports.cc',
  'feeds.cc',
  'format.cc',
  'generate.cc',
  'ignored_options.cc',
  'import.cc',
  'interrupts.cc',
  'job.cc',
  'main.cc',
  'non_finite.cc',
  'overrides.cc',
  'plan_text.cc',
  'profile.cc',
  'random.cc',
  'results.cc',
  'row_order.cc',
  'finite_difference.cc',
  'serve.cc',
  'step_log.cc',
  'steps.cc',
  'summary.cc',
  'terminal.cc',
  'validation.cc',
  'reference_graphs.cc',
  link_with: [cli_options, server],
  dependencies: [headers, json, spdlog, str_format],
  override_options: unity,
)
