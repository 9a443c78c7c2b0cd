# For Ray's cluster launcher. From the top of the checkout: ray up cluster/aws.yaml. See docs/deploying.md.
cluster_name: memeray
# `ray up` copies your ~/.ray/auth_token, which it creates if need be, to the head, and the head to each worker.
auth_mode: token
# Twice the recipe's cluster.workers, as is the gpu type's.
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: YOUR-REGION
  use_internal_ips: true
  # Stopped nodes would keep their disks, and be charged for them.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: YOUR-REGISTRY/memeray:1
  container_name: memeray
  run_options:
    - --ulimit nofile=65536:65536
    - --env MEMERAY_RECIPE=/etc/memeray/recipe.yaml
    - --env MEMERAY_STORE=s3://YOUR-BUCKET/store
    - --env MLFLOW_TRACKING_URI=https://YOUR-MLFLOW-SERVER
    - --env AWS_DEFAULT_REGION=YOUR-REGION
    - --env RAY_USAGE_STATS_ENABLED=0
  worker_run_options:
    - --gpus all

file_mounts:
  /etc/memeray/recipe.yaml: cluster/recipe.yaml

head_node_type: head
available_node_types:
  head:
    # Not 0: Ray Data sizes its work by the nodes that exist, and ingest should not need a GPU node.
    # The machine's other CPUs are for the driver and Ray itself.
    resources: {CPU: 4}
    node_config:
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Name: YOUR-HEAD-PROFILE}
      # Ubuntu with Docker, the AWS CLI, NVIDIA's container toolkit and a driver for CUDA 13.
      ImageId: &machine-image YOUR-AMI
      # Without a group of yours, the launcher makes one that opens SSH to the world, whatever rules are added to it.
      NetworkInterfaces: &private
        - DeviceIndex: 0
          SubnetId: YOUR-SUBNET
          Groups: [YOUR-SECURITY-GROUP]
          AssociatePublicIpAddress: false
      MetadataOptions: &metadata {HttpTokens: required}
      # The machine image, memeray's image, and the backbones and zips in ~/.cache.
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 4
    # Two CPUs go with the GPU, and the rest decode pictures.
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      # The launcher gives workers no role of its own accord, and memeray sends them no credentials.
      IamInstanceProfile: {Name: YOUR-WORKER-PROFILE}
      ImageId: *machine-image
      NetworkInterfaces: *private
      MetadataOptions: *metadata
      BlockDeviceMappings: *disk

# For an image in ECR. It runs on each machine, before the image is pulled.
initialization_commands:
  - aws ecr get-login-password --region YOUR-REGION | docker login --username AWS --password-stdin YOUR-REGISTRY

# Empty, because Ray's defaults run pip, and the image has everything.
setup_commands: []
head_setup_commands: []

# `ray up` turns autoscaler v2 on. It also passes on your own machine's choice of usage statistics, hence the flag.
head_start_ray_commands:
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379
