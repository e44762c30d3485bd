"""The rules about jobs, each a transaction on the store."""
