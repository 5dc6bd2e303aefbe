# Adds memwatch to an image that has torch, and leaves its system packages as they were. It needs
# no GPU. A compiler is installed only if the image has none, and only for the build.
# From the repository's root: docker build -f deploy/docker/job.Dockerfile --build-arg BASE=IMAGE .
ARG BASE
FROM ${BASE}
USER root
COPY pyproject.toml README.md memwatch.pth /source/
COPY memwatch /source/memwatch
# torch is in the image's own Python, so memwatch goes there even if that is externally managed.
RUN set -eu; \
    packages() { dpkg-query -W -f '${db:Status-Status} ${binary:Package}\n' | sed -n 's/^installed //p'; }; \
    added=; \
    if ! { command -v g++ || command -v c++ || command -v clang++; }; then \
        before=$(packages); \
        apt-get update; \
        apt-get install -y --no-install-recommends g++; \
        added=$(packages | grep -vxF "$before"); \
    fi; \
    PIP_BREAK_SYSTEM_PACKAGES=1 pip install --no-cache-dir /source; \
    memwatch build; \
    if [ -n "$added" ]; then apt-get purge -y $added; rm -rf /var/lib/apt/lists/*; fi; \
    rm -rf /source
ENV MEMWATCH=1
