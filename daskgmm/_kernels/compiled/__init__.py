"""The loops that Numba compiles. `entry_points.py` lists what the folder offers."""
