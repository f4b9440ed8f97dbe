# What `tools/dev wheel` needs besides environment.yml.
name: plait-wheel
channels:
  - conda-forge
dependencies:
  - python=3.11  # Nanobind's stable ABI starts at 3.12, so this version gets a module of its own.
  - auditwheel=6
  - wheel=0
