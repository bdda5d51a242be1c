# List runs: state, progress, loss, speed, parent, and the settings that differ.
defaults:
  - common
  - _self_

runs: [] # names, patterns such as lr-*, groups or run folders; none: all under root
