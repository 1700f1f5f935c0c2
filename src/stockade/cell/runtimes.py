"""The flags that runsc always gets."""

# The writable layer is the engine's own, on the capped disk. No socket of the host's may be reached through a mount.
# A setuid program gains only what gVisor's own kernel grants, and nothing under `no-new-privileges`.
# As on Linux, PID 1 gets only the signals that it handles.
RUNSC_FLAGS = ("--overlay2=none", "--host-uds=none", "--allow-suid", "--signal-unkillable-policy=linux")
