# One image for the launcher and the workers. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t evenkeel .
#   docker run --rm --shm-size 1g -v "$PWD:/data" evenkeel evenkeel demo
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client openssh-server procps tini \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && mkdir -p /run/sshd

# The MPI operator mounts each job's own key pair, read-only. It serves as the host key too, so the image holds
# no key. Pods are new each time, so no list of known hosts can be kept.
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
RUN python -m venv /opt/evenkeel \
    && /opt/evenkeel/bin/pip install --no-cache-dir --compile --constraint /source/constraints.txt /source \
    && /opt/evenkeel/bin/python -m evenkeel.jobs.training.precompile \
    && rm -rf /source

ENV PATH=/opt/evenkeel/bin:$PATH
WORKDIR /data
# tini passes SIGTERM on to the launcher, and collects the ranks that a killed mpirun leaves.
ENTRYPOINT ["tini", "--"]
CMD ["evenkeel", "--help"]
