# A Ray cluster on your own machines: a head, which runs the front end, and workers with GPUs. See docs/guide/deploy.md.
#
#     ray get-auth-token --generate
#     ray up cluster.yaml
cluster_name: warmslot

provider:
  type: local
  head_ip: 192.0.2.10  # put your machines' addresses here
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/warmslot  # copied to the head, which starts the workers with it

file_mounts:
  ~/warmslot: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: [.git, .venv, "*.gguf"]

# Only the dependencies matter to a job, which brings its own copy of the code.
setup_commands:
  - python3 -m venv ~/warmslot-env
  - grep -q warmslot-env ~/.profile || echo '. ~/warmslot-env/bin/activate' >> ~/.profile
head_setup_commands:
  - cd ~/warmslot && ~/warmslot-env/bin/pip install -c constraints.txt '.[cluster,vision]'
worker_setup_commands:
  - cd ~/warmslot && ~/warmslot-env/bin/pip install -c constraints.txt '.[cluster,cuda]'

# RAY_JOB_STOP_WAIT_TIME_S: `ray job stop` would otherwise kill a server after 3 s.
head_start_ray_commands:
  - ~/warmslot-env/bin/ray stop
  - >-
    . ~/warmslot-env/bin/activate;
    RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_JOB_STOP_WAIT_TIME_S=300
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ~/warmslot-env/bin/ray stop
  - >-
    . ~/warmslot-env/bin/activate;
    RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_JOB_STOP_WAIT_TIME_S=300
    ray start --address=$RAY_HEAD_IP:6379
