"""When a schedule ticks: intervals, crontab strings and APScheduler's triggers."""

from pseudocron.recurrence.crontabs import crontab, is_crontab
from pseudocron.recurrence.parsing import BUILT_IN, parse
from pseudocron.recurrence.rule import Recurrence, from_interval

__all__ = ["BUILT_IN", "Recurrence", "crontab", "from_interval", "is_crontab", "parse"]
