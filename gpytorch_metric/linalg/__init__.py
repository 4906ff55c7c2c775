"""Linear algebra on plain tensors. Nothing here knows about kernels, spaces or GPyTorch."""
