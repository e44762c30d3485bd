"""Schedules. Declared ones and events are the same record, and tick by the same rules."""
