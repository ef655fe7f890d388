"""Config layering, and the one runner behind fit, tryon and evaluate."""
