"""Video frames to face tracks, and separated audio back into a video. No module here imports torch."""
