"""AvatarMix's composition: head swapping, skin tone transfer, body reshaping and the crops for the refiners."""
