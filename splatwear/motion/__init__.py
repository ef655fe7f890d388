"""Load motions from presets or files, and retarget them to an avatar."""
