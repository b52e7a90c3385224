"""Put this process's batch job back in the queue, if it was Slurm that asked it to stop."""

import os
import re
import subprocess
import time

from isograd.errors import one_line
from isograd.launch.signals import WARNINGS

_TRIES = 3
_ANSWER_S = 20


def in_batch_job() -> bool:
    return os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_JOB_ID" in os.environ


def restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def requeue_if_due(signal_number: int, most: int) -> tuple[bool, str]:
    """Whether the job comes back, and a sentence about it."""
    if not in_batch_job():
        return False, ""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # the last task's own id is also that of the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        facts = dict(
            re.findall(r"(?<!\S)(JobState|Reason|Restarts|PreemptTime|EndTime)=(\S+)", _scontrol("show", "job", job))
        )
        if int(facts.get("Restarts", 0)) > restarts():
            return True, f"Slurm has requeued job {job}."
        if not _is_slurms_doing(facts, signal_number):
            return False, ""
        if restarts() >= most:
            return False, f"Job {job} is not requeued: it has reached cluster.max_requeues={most}."
        _scontrol("requeue", job)
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, f"Job {job} is not requeued: {one_line(error)}."
    return True, f"Job {job} is requeued."


def _is_slurms_doing(facts: dict[str, str], signal_number: int) -> bool:
    """scancel sends the same signal as pre-emption and the time limit, but ends the job's RUNNING state first."""
    if facts.get("JobState") == "RUNNING":
        return signal_number in WARNINGS or facts.get("PreemptTime", "None") != "None"
    without_grace = facts.get("PreemptTime", "None") == facts.get("EndTime")
    return without_grace or facts.get("Reason") == "TimeLimit" or facts.get("JobState") in ("TIMEOUT", "PREEMPTED")


def _scontrol(*words: str) -> str:
    for attempt in range(_TRIES):
        time.sleep(attempt)  # a busy controller may answer later
        answer = subprocess.run(
            ["scontrol", *words], capture_output=True, text=True, errors="replace", timeout=_ANSWER_S
        )
        if answer.returncode == 0:
            return answer.stdout
    raise OSError(answer.stderr)
