"""Factorisations and solves on plain tensors. Nothing here knows about kernels, spaces or GPyTorch."""
