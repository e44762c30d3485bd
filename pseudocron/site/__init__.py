"""One app's settings, store and clock, and what the app has registered."""
