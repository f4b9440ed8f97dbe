# An Abseil that is not Plait's, for a host program in `tools/dev test-package`.
name: plait-other-abseil
channels:
  - conda-forge
dependencies:
  - libabseil=20230802
