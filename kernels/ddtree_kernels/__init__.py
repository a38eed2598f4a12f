"""Triton kernels for tree speculation, each beside its PyTorch twin (`*_torch`).

A twin takes the same arguments as its kernel. It is the test oracle and the CPU path.

Shapes throughout the project use one alphabet:

    bs      requests in the batch
    F       draft block, anchor included; in a tree, its longest path, which is a multiple of that
    N       nodes of a tree, root included (budget + 1)
    K       candidate tokens per drafted position
    V       vocabulary
    R       rows of a logits matrix
    T       tiles that a row of logits is cut into
    H       hidden size
    Hq, Hk  query and key/value heads of attention; D is their size
    S       slots of a cache or a pool
    B       buckets of a hash table
    P       parts that a prefix is split into
    L       Gated DeltaNet (GDN) layers
    Gk, Gv  key and value heads of a GDN layer; Dk and Dv are their sizes
    C       channels of its convolution, 2 * Gk * Dk + Gv * Dv; W is the filter's width
"""
