"""Job processes: small runners, each with a lease of its own, that a runner starts for isolated jobs."""
