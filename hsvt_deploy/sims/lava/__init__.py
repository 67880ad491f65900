"""The Lava simulators: lava-dl in this process, and lava-nc on its own runtime in others."""
