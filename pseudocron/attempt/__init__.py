"""One try at one job, in its thread or on its event loop."""
