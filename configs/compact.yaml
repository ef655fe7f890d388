# Pre-training of the compact backbone, which the cpu profile uses instead of Difix.
seed_everything: 42

model:
  class_path: splatwear.lightning_modules.pretraining.BackbonePretraining
  init_args:
    backbone:
      class_path: splatwear.model_zoo.backbone.Backbone
      init_args:
        vae:
          block_out_channels: [16, 32, 64, 64]
          down_block_types: [DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D]
          up_block_types: [UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D]
          layers_per_block: 1
          latent_channels: 16
          norm_num_groups: 1
          scaling_factor: 1.0
          mid_block_add_attention: false
        unet:
          in_channels: 16
          out_channels: 16
          block_out_channels: [48, 96]
          down_block_types: [DownBlock2D, CrossAttnDownBlock2D]
          up_block_types: [CrossAttnUpBlock2D, UpBlock2D]
          layers_per_block: 1
          norm_num_groups: 4
          cross_attention_dim: 16
          attention_head_dim: 2
          use_linear_projection: true
          time_embedding_dim: 16
        prompt_tokens: 4
        inpainting: true
    perceptual:
      class_path: splatwear.metrics.perceptual.Perceptual
    loss:
      # Scaled up so that small errors still give gradients well above AdamW's epsilon.
      l2: 30.0
      lpips: 0.0
      gram: 0.0
    learning_rate: 2.5e-3
    warmup_steps: 100

data:
  class_path: splatwear.datamodules.splat_artifacts.SplatArtifactData
  init_args:
    built_in_people: 24
    size: 128
    views: 160
    crop: 64
    batch_size: 8

trainer:
  max_steps: 8000
  val_check_interval: 1000
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  gradient_clip_val: 1.0
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args:
      save_dir: runs
      name: compact
      default_hp_metric: false
  callbacks:
    - class_path: splatwear.callbacks.last_validation.ValidateAtLastStep
    - class_path: splatwear.callbacks.predictions.WritePredictions
    - class_path: splatwear.callbacks.export.ExportResults
