# Table II, without the Non-Linear Deformer: one pose-driven StyleUNet learns from the teacher's frames alone.
#   python train.py fit --config avatarvton.yaml --config configs/ablations/no-nld.yaml
model:
  init_args:
    architecture:
      branch_networks: false
      shading: rgb

data:
  init_args:
    branches: target
