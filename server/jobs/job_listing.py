"""Describes jobs to those who look after a server."""

import time

from zyxc.compiler.ir.errors import Error
from zyxc.server.jobs.queue import Job
from zyxc.server.jobs.runner import JobCancelledError
from zyxc.server.protocol import JobState, Json, write_error
from zyxc.server.store.cache_miss import MISS_REASONS


def describe_job(job: Job, label: str | None) -> Json:
    """The cause of a failure names no input or node of the user's, since a job has only the canonical graph."""
    outcome = job.outcome.result() if job.outcome.done() else None
    now = time.monotonic()
    return {
        "id": job.id,
        "state": job_state(job),
        "progress": _describe_result(outcome) if isinstance(outcome, dict) else job.progress,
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


def _describe_result(outcome: Json) -> str:
    if outcome["cache"] == "hit":
        return "its plan came while it waited"
    return f"compiled ({MISS_REASONS.get(outcome.get('miss_reason', ''), 'a miss')})"
