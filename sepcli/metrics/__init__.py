"""SI-SNR, the optional metrics and the ideal masks."""
