# The second stage, which trains the refiner to preserve artifact-free renders. Add to the first stage's command:
#   --config configs/zoo/fullbodyfix-compact-2.yaml --model.refiner.adapter FIRST_RUN
model:
  init_args:
    loss:
      lpips: 4.0
    learning_rate: 2.5e-3

data:
  init_args:
    clean_share: 0.25

trainer:
  max_steps: 2200
  val_check_interval: 2200
