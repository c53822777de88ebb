"""Export models to formats that run without sepcli."""
