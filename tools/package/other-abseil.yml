# A host program in `tools/dev test-package` uses this Abseil, which is not Plait's.
name: plait-other-abseil
channels:
  - conda-forge
dependencies:
  - libabseil=20230802
