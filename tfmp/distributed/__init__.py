"""Makes one job of a process on each machine. Nothing here imports a framework."""
