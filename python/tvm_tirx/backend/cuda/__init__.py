"""NVIDIA GPUs: their descriptors, their rules and their compiler."""
