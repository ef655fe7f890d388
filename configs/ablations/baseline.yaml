# Table II's baseline, the teacher with Animatable Gaussians: a single StyleUNet, with no flows and no discriminator.
model:
  init_args:
    architecture:
      branch_networks: false
      shading: rgb
    flows: null
    loss:
      adversarial: 0.0

data:
  init_args:
    branches: target
