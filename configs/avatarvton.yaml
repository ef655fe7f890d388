# AvatarVTON at the paper's size. The paper gives no learning rates, loss weights or step count, so these follow
# Animatable Gaussians. cpu/avatarvton.yaml scales it down, and ablations/ has the variants of the paper's Table II.
seed_everything: 42

model:
  class_path: splatwear.lightning_modules.avatar_vton.AvatarVTON
  init_args:
    architecture:
      size: 1024
      width: 128
    perceptual:
      class_path: splatwear.metrics.perceptual.Perceptual
    loss:
      lpips: 0.1
      adversarial: 0.01
      window: 256
    flows:
      cells: 128
    learning_rate: 5.0e-4

data:
  class_path: splatwear.datamodules.try_on.TryOnData
  init_args:
    teacher:
      class_path: splatwear.model_zoo.teachers.idm.Idm
    size: 1024
    source_frames: 8000
    frames: 800
    num_workers: 2

trainer:
  precision: bf16-mixed
  max_steps: 30000
  val_check_interval: 2500
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args:
      save_dir: runs
      name: avatarvton
      default_hp_metric: false
  callbacks:
    - class_path: splatwear.callbacks.try_on.TryOnResults
    - class_path: splatwear.callbacks.last_validation.ValidateAtLastStep
    - class_path: splatwear.callbacks.predictions.WritePredictions
    - class_path: splatwear.callbacks.export.ExportResults
