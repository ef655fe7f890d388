# Trains the shipped seamfix-compact. DIRECTORY contains 16 avatars of the VALID library:
#   python train.py fit --config seamfix.yaml --profile cpu --config configs/zoo/seamfix-compact.yaml --data.people DIRECTORY
model:
  init_args:
    loss:
      lpips: 2.0
    learning_rate: 7.0e-3
    warmup_steps: 100

data:
  init_args:
    views: 16
    samples: 2304
    also_built_in: true
    built_in_people: 32
    clean_share: 0.35
    detail:
      spacing: 0.005
      steps: 20

trainer:
  max_steps: 14000
  val_check_interval: 3500
