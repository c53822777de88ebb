"""Dataset layouts, corpora, dynamic mixing and augmentation."""
