"""Block streams, resampling, overlap-add, permutation, gain fitting and bandwidth extension."""
