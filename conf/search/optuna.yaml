# @package _global_
# Let Optuna choose the learning rate and weight decay. It needs the `sweep` extra:
#   python train.py -m +experiment=clip_digits +search=optuna
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize  # of eval.objective
    n_trials: 12
    n_jobs: 4  # trials per batch, and so per array on Slurm
    sampler:
      seed: 0
      n_startup_trials: 4
    params:
      optim.lr: tag(log, interval(1e-4, 1e-2))
      optim.weight_decay: interval(0, 0.3)
