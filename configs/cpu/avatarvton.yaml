# The cpu profile's overrides of ../avatarvton.yaml. Training takes minutes on two cores.
model:
  init_args:
    architecture:
      size: 128
      width: 8
    loss:
      shift: 0.5
      window: 48
    flows:
      cells: 24
      rate: 0.001
      inner_steps: 10
      smoothness: 0.0007
      start: 0.15
    learning_rate: 1.0e-2
    detail_rate: 1.0e-2
    discriminator_width: 16

data:
  init_args:
    teacher:
      class_path: splatwear.model_zoo.teachers.warp.Warp
    size: 512
    source_frames: 96
    frames: 64
    held_out: 8
    spacing: 0.003
    source_spacing: 0.007
    num_workers: 0

trainer:
  accelerator: cpu
  precision: 32-true
  max_steps: 400
  val_check_interval: 200
  log_every_n_steps: 10
