# A bundle, with no torch: the exporter, and what the init container copies into a pod.
# Build it from the repository's root. After `make wheel`, it has the prebuilt shims that jobs need.
FROM python:3.12.11-slim-bookworm AS build
COPY . /source
RUN set -- /source/dist/memwatch-*-manylinux*_"$(uname -m)".whl; [ -e "$1" ] || set -- /source; \
    /source/deploy/make-bundle "$@" /opt/memwatch

FROM python:3.12.11-slim-bookworm
COPY --from=build /opt/memwatch /opt/memwatch
ENV PATH=/opt/memwatch/bin:$PATH
# Where NVIDIA's runtime is the default one, these bring NVML without taking a GPU.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility
USER 65534:65534
EXPOSE 14391
ENTRYPOINT ["memwatch", "serve", "--host", "0.0.0.0"]
