"""The host's view: NVML, /proc and cgroups, and joining those to records. Never imports torch."""
