"""The 2D try-on models that supervise AvatarVTON."""
