# One image for the head and the workers. From the top of the checkout:
#   docker build --platform linux/amd64 --file cluster/Dockerfile --tag YOUR-REGISTRY/memeray:1 .

# constraints.txt is for this Python. Torch's wheels bring CUDA's libraries, and the node brings the driver.
FROM python:3.11-slim-bookworm

# wget is for KubeRay's probes. The launcher copies files with rsync, and its head reaches workers over SSH.
# Triton, which some of torch's GPU operators use, needs a C compiler when it first runs.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Ray looks for jobs/student.py in the folder where the head was started.
WORKDIR /opt/memeray

# No virtual environment: the launcher's login shells reset PATH, and would lose it.
# The dependencies, some gigabytes, have a layer of their own that a change of code leaves alone.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        >/tmp/requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement /tmp/requirements.txt

COPY README.md ./
COPY jobs jobs
COPY memeray memeray
# memeray/recipes/spaces is a link to this folder.
COPY tune_spaces tune_spaces
RUN pip install --no-cache-dir --no-deps --editable .

# The launcher mounts the token as a file that only the host's user, 1000 on Ubuntu, can read.
# Docker would create ~/.ray for that mount as root's.
RUN useradd --create-home --uid 1000 --shell /bin/bash ray \
    && install --directory --owner ray --group ray /home/ray/.cache /home/ray/.ray
USER 1000:1000

# The launcher reads HOME from the image. GKE mounts the GPU driver in /usr/local/nvidia.
ENV HOME=/home/ray \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_idle_worker_killing_time_threshold_ms=120000

CMD ["bash"]
