# The cpu profile's overrides of ../seamfix.yaml. Training takes minutes on two cores.
model:
  init_args:
    refiner:
      init_args:
        backbone: compact
        # A run this short does not overfit, and sampling the dropout masks is slow on a CPU.
        dropout: 0.0
    loss:
      # The squared error is averaged over the whole image, so LPIPS would dominate at equal weights.
      l2: 100.0
      window: 64
    learning_rate: 1.0e-2
    warmup_steps: 30

data:
  init_args:
    size: 128
    views: 12
    partners: 2
    built_in_people: 12
    # Portraits of this size cannot resolve a finer spacing.
    detail:
      spacing: 0.006
      steps: 20
    num_workers: 0

trainer:
  accelerator: cpu
  precision: 32-true
  gradient_clip_val: 1.0
  max_steps: 1400
  val_check_interval: 700
  log_every_n_steps: 10
