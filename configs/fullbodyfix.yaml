# FullbodyFix as AvatarMix trains it (Sec. 3.3 and the supplement). cpu/fullbodyfix.yaml scales it down.
seed_everything: 42

model:
  class_path: splatwear.lightning_modules.adapters.FullbodyFix
  init_args:
    refiner:
      class_path: splatwear.model_zoo.refiner.Refiner
      init_args:
        backbone: nvidia/difix
        unet_rank: 16
        decoder_rank: 4
        dropout: 0.1
    perceptual:
      class_path: splatwear.metrics.perceptual.Perceptual
    loss:
      l2: 1.0
      lpips: 1.0
      gram: 0.5
    learning_rate: 5.0e-4

data:
  class_path: splatwear.datamodules.double_swap.DoubleSwapData
  init_args:
    size: 896
    width: 488
    views: 72
    batch_size: 1
    num_workers: 4

trainer:
  precision: bf16-mixed
  # The paper's 5 epochs of 19,000 pairs. The training stream is infinite, so the length is given in steps.
  max_steps: 95000
  val_check_interval: 5000
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args:
      save_dir: runs
      name: fullbodyfix
      default_hp_metric: false
  callbacks:
    - class_path: splatwear.callbacks.samples.FullBodySamples
    - class_path: splatwear.callbacks.samples.ReshapeSamples
    - class_path: splatwear.callbacks.last_validation.ValidateAtLastStep
    - class_path: splatwear.callbacks.predictions.WritePredictions
    - class_path: splatwear.callbacks.export.ExportResults
