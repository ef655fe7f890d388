"""AvatarVTON's networks: the branches, the Non-Linear Deformer and the discriminator."""
