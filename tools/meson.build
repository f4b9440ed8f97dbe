cli11 = dependency('CLI11', include_type: 'system')
spdlog = dependency('spdlog', include_type: 'system')

# The parser runs once, and optimising it would double its compile time.
cli_options = static_library(
  'cli-options',
  'cli/options.cc',
  dependencies: [headers, cli11],
  override_options: ['optimization=0'],
)

cli = static_library(
  'cli',
  'cli/commands.cc',
  'cli/format.cc',
  'cli/job.cc',
  'cli/main.cc',
  'cli/overrides.cc',
  'cli/random.cc',
  'cli/terminal.cc',
  link_with: cli_options,
  dependencies: [headers, spdlog],
  override_options: unity,
)

executable(
  'plait-bench',
  'bench/limits.cc',
  'bench/main.cc',
  dependencies: [plait, onednn],
  override_options: unity,
  build_by_default: not meson.is_subproject(),
)
