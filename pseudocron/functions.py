"""Every name of the `pseudocron` package. To make a name public, add it here.

`import x as x` is how type checkers are told that an import is meant for users.
"""

from pseudocron.api.task import Task as Task
from pseudocron.api.task import recurring as recurring
from pseudocron.api.task import task as task
from pseudocron.attempt.current import CurrentJob as CurrentJob
from pseudocron.attempt.current import JobLogHandler as JobLogHandler
from pseudocron.attempt.current import current_job as current_job
from pseudocron.cron import PseudoCron as PseudoCron
from pseudocron.jobs.attachments import LogLine as LogLine
from pseudocron.jobs.job import Attempt as Attempt
from pseudocron.jobs.job import ChildFailed as ChildFailed
from pseudocron.jobs.job import Job as Job
from pseudocron.log import JobFields as JobFields
from pseudocron.methods import CurrentInstance as _CurrentInstance
from pseudocron.model.errors import BrokerError as BrokerError
from pseudocron.model.errors import Fail as Fail
from pseudocron.model.errors import InvalidInput as InvalidInput
from pseudocron.model.errors import JobCancelled as JobCancelled
from pseudocron.model.errors import JobNotFound as JobNotFound
from pseudocron.model.errors import JobStopped as JobStopped
from pseudocron.model.errors import JobTimedOut as JobTimedOut
from pseudocron.model.errors import LockUnavailable as LockUnavailable
from pseudocron.model.errors import NeedsReview as NeedsReview
from pseudocron.model.errors import NoInstance as NoInstance
from pseudocron.model.errors import NotInJob as NotInJob
from pseudocron.model.errors import PseudoCronError as PseudoCronError
from pseudocron.model.errors import Retry as Retry
from pseudocron.model.errors import SettingsError as SettingsError
from pseudocron.model.errors import StoreError as StoreError
from pseudocron.model.errors import UnknownHook as UnknownHook
from pseudocron.model.errors import WrongState as WrongState
from pseudocron.model.limit import Limit as Limit
from pseudocron.recurrence import crontab as crontab
from pseudocron.schedules.events import Event as Event
from pseudocron.site.actions import add_action as add_action
from pseudocron.site.actions import add_filter as add_filter
from pseudocron.site.actions import apply_filters as apply_filters
from pseudocron.site.actions import around_job as around_job
from pseudocron.site.actions import do_action as do_action
from pseudocron.site.actions import on as on
from pseudocron.site.actions import remove_action as remove_action
from pseudocron.site.signals import job_cancelled as job_cancelled
from pseudocron.site.signals import job_enqueued as job_enqueued
from pseudocron.site.signals import job_failed as job_failed
from pseudocron.site.signals import job_finished as job_finished
from pseudocron.site.signals import job_needs_review as job_needs_review
from pseudocron.site.signals import job_started as job_started
from pseudocron.wordpress.events import get_schedules as get_schedules

# These are the methods of PseudoCron, acting on the current instance.
_current = _CurrentInstance()

add_task_to_queue = _current.add_task_to_queue
add_tasks_to_queue = _current.add_tasks_to_queue
schedule_task = _current.schedule_task
unschedule_task = _current.unschedule_task
get_job = _current.get_job
find_jobs = _current.find_jobs
run_due = _current.run_due
pause = _current.pause
resume = _current.resume
dashboard_link = _current.dashboard_link
spawn_cron = _current.spawn_cron
schedule_event = _current.schedule_event
schedule_single_event = _current.schedule_single_event
reschedule_event = _current.reschedule_event
unschedule_event = _current.unschedule_event
clear_scheduled_hook = _current.clear_scheduled_hook
unschedule_hook = _current.unschedule_hook
get_scheduled_event = _current.get_scheduled_event
next_scheduled = _current.next_scheduled
get_schedule = _current.get_schedule
get_option = _current.get_option
add_option = _current.add_option
update_option = _current.update_option
delete_option = _current.delete_option
get_transient = _current.get_transient
set_transient = _current.set_transient
delete_transient = _current.delete_transient
acquire_lock = _current.acquire_lock
release_lock = _current.release_lock
lock = _current.lock
publish_task = _current.publish_task

aadd_task_to_queue = _current.aadd_task_to_queue
aadd_tasks_to_queue = _current.aadd_tasks_to_queue
aschedule_task = _current.aschedule_task
aunschedule_task = _current.aunschedule_task
aget_job = _current.aget_job
afind_jobs = _current.afind_jobs
arun_due = _current.arun_due
apause = _current.apause
aresume = _current.aresume
adashboard_link = _current.adashboard_link
aspawn_cron = _current.aspawn_cron
aschedule_event = _current.aschedule_event
aschedule_single_event = _current.aschedule_single_event
areschedule_event = _current.areschedule_event
aunschedule_event = _current.aunschedule_event
aclear_scheduled_hook = _current.aclear_scheduled_hook
aunschedule_hook = _current.aunschedule_hook
aget_scheduled_event = _current.aget_scheduled_event
anext_scheduled = _current.anext_scheduled
aget_schedule = _current.aget_schedule
aget_option = _current.aget_option
aadd_option = _current.aadd_option
aupdate_option = _current.aupdate_option
adelete_option = _current.adelete_option
aget_transient = _current.aget_transient
aset_transient = _current.aset_transient
adelete_transient = _current.adelete_transient
aacquire_lock = _current.aacquire_lock
arelease_lock = _current.arelease_lock
alock = _current.alock
apublish_task = _current.apublish_task
