# One image for the launcher and the workers. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t evenkeel .
#   docker run --rm --shm-size 1g -v "$PWD:/data" evenkeel evenkeel demo
#
# For NVIDIA GPUs, add --build-arg EXTRAS=cuda. That installs CUDA's libraries, and the host supplies the driver.
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client openssh-server procps tini \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && mkdir -p /run/sshd

# These settings serve MPIJobs that run as root. `evenkeel submit` sets its own user and ssh settings.
# The MPI operator mounts each job's own key pair, which serves as the host key too, so the image holds no key.
RUN printf '%s\n' 'HostKey /root/.ssh/id_rsa' 'StrictModes no' 'PasswordAuthentication no' \
        > /etc/ssh/sshd_config.d/evenkeel.conf \
    && printf '%s\n' 'StrictHostKeyChecking no' 'UserKnownHostsFile /dev/null' 'BatchMode yes' \
        'ConnectionAttempts 10' 'LogLevel ERROR' > /etc/ssh/ssh_config.d/evenkeel.conf

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY launcher /source/launcher
COPY jobs /source/jobs
COPY monitor /source/monitor
COPY deploy /source/deploy
COPY docs /source/docs
ARG EXTRAS=
# Numba loads compiled kernels only from a folder that it can write to, and pods run as any user.
ENV NUMBA_CACHE_DIR=/var/cache/evenkeel-kernels
RUN python -m venv /opt/evenkeel \
    && /opt/evenkeel/bin/pip install --no-cache-dir --compile --constraint /source/constraints.txt \
        "/source${EXTRAS:+[$EXTRAS]}" \
    && /opt/evenkeel/bin/python -m evenkeel.jobs.training.precompile \
    && chmod -R a+rwX "$NUMBA_CACHE_DIR" \
    && rm -rf /source

# NVIDIA's container runtime reads this. Which GPUs a container gets is left to Kubernetes or `docker run --gpus`.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV PATH=/opt/evenkeel/bin:$PATH
WORKDIR /data
# tini passes SIGTERM on to the launcher, and reaps the ranks that a killed mpirun leaves behind.
ENTRYPOINT ["tini", "--"]
CMD ["evenkeel", "--help"]
