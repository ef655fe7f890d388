"""AvatarVTON's evaluation protocol."""
