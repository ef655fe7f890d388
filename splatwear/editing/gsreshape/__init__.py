"""GSReshape: refitting clothes to another body shape without new intersections (AvatarMix, Sec. 3.2 and B.2)."""
