"""The training configs and the profiles that scale them."""
