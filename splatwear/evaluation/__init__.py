"""Both papers' evaluation protocols, and their reports."""
