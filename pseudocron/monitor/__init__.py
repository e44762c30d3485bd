"""Health and metrics, from one reading of the store."""
