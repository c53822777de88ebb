"""Speech activity, segmentation, speaker clustering and assignment, in NumPy."""
