"""DDTREE: verify a tree of DFlash drafts in one target pass. Shapes: see `ddtree_kernels`."""
