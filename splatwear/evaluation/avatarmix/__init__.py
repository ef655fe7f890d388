"""AvatarMix's evaluation protocol."""
