"""The weights format, the bundled models, and other tools' checkpoints."""
