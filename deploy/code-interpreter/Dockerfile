# Python, bash and JavaScript/TypeScript kernels, with NumPy, pandas, matplotlib and JupyterLab.
# Build it from the top of the repository, with `pinfold image build` or `docker build`:
#
#   pinfold image build -t code-interpreter -f deploy/code-interpreter/Dockerfile .
#
# BASE needs glibc, bash, and either Python 3.11 or later or an apt that can install it.
ARG BASE=python:3.12-slim
FROM ${BASE} AS interpreter
USER 0

# For a mirror, or a proxy with its own certificate.
ARG PIP_INDEX_URL
ARG PIP_CERT

RUN python3 -c 'import ensurepip' 2>/dev/null || { \
      apt-get update \
      && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-venv \
      && rm -rf /var/lib/apt/lists/*; }

COPY deploy/code-interpreter/requirements.txt /opt/code-interpreter/
RUN python3 -m venv /opt/code-interpreter/venv \
    && /opt/code-interpreter/venv/bin/pip install --no-cache-dir \
      -r /opt/code-interpreter/requirements.txt
ENV PATH=/opt/code-interpreter/venv/bin:$PATH LANG=C.UTF-8
# E2B's clients run each command in a login shell, where Debian's /etc/profile resets PATH.
RUN mkdir -p /etc/profile.d \
    && echo 'PATH=/opt/code-interpreter/venv/bin:$PATH' >/etc/profile.d/code-interpreter.sh

# Pinfold mounts its own copy of the profile and the hook. These are for every other runtime.
COPY src/pinfold/share/notebook/pinfold_profile.py src/pinfold/share/notebook/pinfold_hook.py \
     src/pinfold/share/notebook/kernelspecs.py deploy/code-interpreter/install.py \
     /opt/code-interpreter/
RUN python -B /opt/code-interpreter/install.py && rm /opt/code-interpreter/install.py

WORKDIR /workspace
CMD ["/opt/code-interpreter/code-interpreter.sh"]

# As E2B's own template: `--target e2b -t e2b-default` makes it the default for E2B's clients.
FROM interpreter AS e2b
# The ready commands of a template built on this one use ss, pgrep and curl.
RUN command -v sudo && command -v git && command -v curl && command -v ss && command -v pgrep || { \
      apt-get update \
      && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates curl git iproute2 procps sudo \
      && rm -rf /var/lib/apt/lists/*; }
# With secure_path, `sudo pip` installs for the kernels too.
RUN useradd -m -s /bin/bash user && echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/user \
    && echo "Defaults secure_path=\"$PATH\"" >/etc/sudoers.d/path \
    && mkdir -p /app && chown user: /app /workspace \
    && find /opt/code-interpreter/venv -type d -exec chown user: {} +
USER user
WORKDIR /home/user

FROM interpreter
