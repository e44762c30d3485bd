"""Schedules and events as an operator sees them."""

from pseudocron.admin import schedules
from pseudocron.schedules import events, operations


def list_schedules(cron):
    return schedules.list_schedules(cron.runtime, kinds=["schedule"], limit=None).items


def list_events(cron):
    return [events.view(event) for event in operations.list_events(cron.runtime)]
