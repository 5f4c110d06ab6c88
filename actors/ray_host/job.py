"""Tells whether this process is the entry point of a Ray job, from variables that Ray sets but does not document."""

import os
from collections.abc import Mapping

JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""Ray sets this variable for a job. It holds JSON that names the job's `working_dir`, if that was uploaded."""

STOP_VARIABLE = "RAY_JOB_STOP_WAIT_TIME_S"
"""This variable holds the seconds between the SIGTERM and the SIGKILL of `ray job stop`."""

_SAVE_S = 30  # the part of that time which is kept for saving the cache


def is_ray_job() -> bool:
    return bool(os.environ.get(JOB_VARIABLE))


def has_uploaded_folder() -> bool:
    """Returns whether the current folder is a job's upload, which every node has and Ray deletes afterwards."""
    return "working_dir" in os.environ.get(JOB_VARIABLE, "")


def job_defaults(environment: Mapping[str, str]) -> dict[str, object]:
    """Returns the settings that a Ray job implies. Outside a job, RAY_ADDRESS may be meant for other programs."""
    if not environment.get(JOB_VARIABLE):
        return {}
    return {
        "ray_address": environment.get("RAY_ADDRESS", "auto"),
        "drain_timeout_s": max(0, int(environment.get(STOP_VARIABLE, 0)) - _SAVE_S),
    }
