"""The parts of the speed benchmarks: compare.py, scaling.py and overheads.py."""
