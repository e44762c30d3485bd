"""Threads, event loops and forks: nothing here knows about jobs."""
