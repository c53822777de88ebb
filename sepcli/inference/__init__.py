"""The Python API, the offline and online pipelines, and the backends that run networks."""
