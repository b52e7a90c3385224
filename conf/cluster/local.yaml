# Ranks on this machine, or those that srun, torchrun or accelerate started.
kind: local
