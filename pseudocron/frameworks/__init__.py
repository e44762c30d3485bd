"""What web frameworks and SQLAlchemy set up around a request, done around a job."""
