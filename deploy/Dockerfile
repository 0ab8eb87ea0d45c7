# The server, for both of the Helm chart's roles. Build it from the top of the repository, with
# `docker build` or `pinfold image build`:
#
#   docker build -t registry.example/pinfold:0.2.0 -f deploy/Dockerfile .
#
# BASE is Debian or Ubuntu, and either has Python 3.11 or later or can install it. A sandbox of the
# image `host` sees this image's system folders, so put nothing secret in them.
ARG BASE=python:3.12-slim
FROM ${BASE}
USER 0

# fuse3 and rclone mount buckets. tini reaps what sandboxes' launchers leave.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      bubblewrap ca-certificates fuse3 libseccomp2 rclone tini \
      $(python3 -c 'import ensurepip' 2>/dev/null || echo python3-venv) \
    && rm -rf /var/lib/apt/lists/*

# For a mirror, or a proxy with its own certificate.
ARG PIP_INDEX_URL
ARG PIP_CERT

# The dependencies have a layer of their own, which most releases share.
COPY pyproject.toml constraints.txt /opt/pinfold/source/
RUN python3 -m venv /opt/pinfold/venv && cd /opt/pinfold/source \
    && python3 -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*p["dependencies"], *p["optional-dependencies"]["server"], sep="\n")' >requirements.txt \
    && ../venv/bin/pip install --no-cache-dir -c constraints.txt -r requirements.txt

# More packages, such as runsc for gVisor, or tools for sandboxes of the image `host`.
ARG PACKAGES
RUN [ -z "$PACKAGES" ] || { apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $PACKAGES \
    && rm -rf /var/lib/apt/lists/*; }

COPY deploy/pinfold-supervise /usr/local/bin/
COPY README.md LICENSE /opt/pinfold/source/
COPY src /opt/pinfold/source/src
RUN /opt/pinfold/venv/bin/pip install --no-cache-dir --no-deps /opt/pinfold/source \
    && rm -r /opt/pinfold/source \
    && ln -s /opt/pinfold/venv/bin/pinfold /usr/local/bin/pinfold \
    && useradd --uid 65532 --no-create-home --home-dir /nonexistent pinfold

# An API replica runs as this user. The chart starts a node as root.
USER 65532:65532
ENV PINFOLD_HOME=/var/lib/pinfold LANG=C.UTF-8
EXPOSE 8080 8443
ENTRYPOINT ["tini", "--", "pinfold"]
CMD ["--help"]
