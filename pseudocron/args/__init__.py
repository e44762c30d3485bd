"""Args and results as their annotations describe them."""
