"""WordPress's events, options, transients and locks."""
