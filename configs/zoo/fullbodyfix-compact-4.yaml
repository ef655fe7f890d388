# The last stage, which increases the LPIPS weight further. Add to the first stage's command:
#   --config configs/zoo/fullbodyfix-compact-4.yaml --model.refiner.adapter THIRD_RUN
model:
  init_args:
    loss:
      lpips: 16.0
    learning_rate: 1.5e-3

data:
  init_args:
    clean_share: 0.12

trainer:
  max_steps: 1500
  val_check_interval: 1500
