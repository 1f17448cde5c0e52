"""One file for each kind of output: how it is recognised, decoded and matched. Nothing here imports torch."""
