"""Describes jobs to those who look after a server."""

import time

from zyxc.compiler.ir.errors import Error
from zyxc.server.jobs.queue import Job
from zyxc.server.jobs.runner import JobCancelledError
from zyxc.server.protocol import JobState, Json, write_error


def describe_job(job: Job, label: str | None) -> Json:
    """The cause of a failure holds none of the user's names, since a job has only the canonical graph."""
    outcome = job.outcome.result() if job.outcome.done() else None
    now = time.monotonic()
    return {
        "id": job.id,
        "state": job_state(job),
        "progress": job.progress if outcome is None else None,
        "failure": write_error(outcome) if isinstance(outcome, Error) else None,
        "created": round(time.time() - (now - job.created), 3),
        "seconds": round((job.finished or now) - job.created, 3),
        "plan": job.key.id,
        "hash": job.key.graph,
        "target": str(job.key.target),
        "numerics": job.key.numerics,
        "budget": job.budget,
        "label": label,
    }


def job_state(job: Job) -> JobState:
    if not job.outcome.done():
        return job.state
    if isinstance(outcome := job.outcome.result(), JobCancelledError):
        return "cancelled"
    return "failed" if isinstance(outcome, Error) else "done"
