"""Recipes, the training loop, checkpoints, losses and optimizers."""
