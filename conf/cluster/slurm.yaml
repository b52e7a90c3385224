# Submit a job, or with -m an array, of nodes x nproc ranks. The other keys are in docs/slurm.md.
kind: slurm
