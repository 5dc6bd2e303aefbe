# Gives the exporter NVML, through the NVIDIA Container Toolkit. It is a file apart because a
# container that asks for a GPU does not start on a host with none.
services:
  exporter:
    pid: host # to match the driver's PIDs with jobs
    # Labels the GPUs with the host's name. Shells do not export HOSTNAME, and `uts: host` needs
    # Compose 2.15.1.
    entrypoint:
      - sh
      - -c
      - NODE_NAME=$$(cat /host/hostname) exec memwatch serve --host 0.0.0.0 "$$@"
      - sh
    volumes:
      - {type: bind, source: /etc/hostname, target: /host/hostname, read_only: true}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, utility]
