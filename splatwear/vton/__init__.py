"""AvatarVTON's templates, training frames, flow rectifier and baking, independent of the networks and the trainer."""
