# The third stage, which increases the LPIPS weight. Add to the first stage's command:
#   --config configs/zoo/fullbodyfix-compact-3.yaml --model.refiner.adapter SECOND_RUN
model:
  init_args:
    loss:
      lpips: 6.0
    learning_rate: 4.0e-3

data:
  init_args:
    clean_share: 0.12

trainer:
  max_steps: 6000
  val_check_interval: 3000
