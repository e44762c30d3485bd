from tests.jobs.declaring import declare, jobs, local_jobs  # noqa: F401
