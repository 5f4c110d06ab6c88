# For `ray job submit --runtime-env runtime-env.yaml`, on a cluster that cluster.yaml did not start.
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "300"  # `ray job stop` would otherwise kill a server after 3 s
