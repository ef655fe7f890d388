# Trains the first stage of the shipped fullbodyfix-compact. DIRECTORY contains 16 avatars of the VALID library:
#   python train.py fit --config fullbodyfix.yaml --profile cpu --config configs/zoo/fullbodyfix-compact.yaml --data.people DIRECTORY
# Stop it after the validation at step 5000. Each numbered config then starts from the previous stage's adapter.
model:
  init_args:
    learning_rate: 7.0e-3
    warmup_steps: 100

data:
  init_args:
    views: 8
    samples: 880
    also_built_in: true
    built_in_people: 32
    clean_share: 0.15
    detail:
      spacing: 0.005
      steps: 20

trainer:
  max_steps: 7500
  val_check_interval: 2500
