# Table II, without the adversarial loss.
model:
  init_args:
    loss:
      adversarial: 0.0
