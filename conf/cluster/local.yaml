# Ranks on this machine, or those that torchrun started.
nproc: 1
