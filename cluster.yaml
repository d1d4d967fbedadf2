# A reslens cluster on AWS: `ray up cluster.yaml`, from the top of the checkout.
# Fill in ImageId first. docs/guides/cluster.md has the steps. They have never been run.
cluster_name: reslens
max_workers: 10
idle_timeout_minutes: 5

# `ray up` copies the token in ~/.ray/auth_token to every node, and creates it if there is none.
auth_mode: token

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  # `ray down` then stops the head, and the next `ray up` starts it with its database in place.
  cache_stopped_nodes: true

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # Keeps replicas off the head. The driver and its own tasks ask for no CPUs.
    resources: {CPU: 0}
    # After any change to this node_config, `ray up` starts a new head with an empty disk.
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default image is Ubuntu 18.04, which is too old for torch.
      ImageId: &image ami-FILL-IN
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: false}

  # One 24 GB GPU. A reclaimed spot node costs only the shards that it was scoring.
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {GPU: 1, "accelerator_type:L4": 1}
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}

  # Four 48 GB GPUs, for up to 70B parameters in 16 bits. On demand, as such weights are slow to
  # fetch again: an idle node is stopped and keeps them on its disk.
  multi_gpu:
    min_workers: 0
    max_workers: 2
    resources: {GPU: 4, "accelerator_type:L40S": 1}
    node_config:
      InstanceType: g6e.12xlarge
      ImageId: *image
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs:
            VolumeSize: 500
            VolumeType: gp3
            Throughput: 500
            Encrypted: true
            DeleteOnTermination: true

# What the package is built from, and no more. Mounting "." would upload .venv and results, and
# Ray reads every file of a mount to hash it, even those in rsync_exclude.
file_mounts:
  ~/reslens-source/pyproject.toml: pyproject.toml
  ~/reslens-source/constraints.txt: constraints.txt
  ~/reslens-source/README.md: README.md
  ~/reslens-source/reslens: reslens
  ~/reslens-source/storage: storage
  ~/reslens-source/tasks: tasks
  ~/reslens-source/workflows: workflows
rsync_exclude: [__pycache__]

# These replace Ray's defaults, which install a nightly Ray. They run again whenever the source
# changes. Each command gets a new shell, which reads ~/.bashrc.
setup_commands:
  - test -x ~/.local/bin/uv || curl -LsSf https://astral.sh/uv/0.13.15/install.sh | sh
  # All nodes must have the same Python, down to the patch number.
  - test -d ~/reslens-venv || ~/.local/bin/uv venv --python 3.11.14 ~/reslens-venv
  - >-
    grep -q reslens-venv ~/.bashrc || printf '%s\n'
    'source ~/reslens-venv/bin/activate'
    'export RESLENS_DB=~/reslens/results/results.duckdb' >> ~/.bashrc
  - >-
    cd ~/reslens-source && rm -rf build &&
    ~/.local/bin/uv pip install --reinstall-package reslens -c constraints.txt 'ray==2.61.0' .
head_setup_commands:
  # The autoscaler starts nodes through boto3.
  - ~/.local/bin/uv pip install -c ~/reslens-source/constraints.txt 'boto3==1.45.8'
worker_setup_commands: []

# Ray's default opens the dashboard on every interface. `ray dashboard` reaches this one by SSH.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536;
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
