"""Django's mail as jobs: the backend that queues a mail, its stored form, and the job that sends it."""
