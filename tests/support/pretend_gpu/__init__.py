"""An H100 made of CPU tensors, on which the real server takes its CUDA branches with real numbers.

Triton kernels run in the interpreter. A graph records operations on the very tensors it saw at
capture and replays only those, so a value that lives in Python, or in a tensor that was replaced,
goes stale as it would on a GPU. Compiled libraries are PyTorch stand-ins written from their
contracts. It cannot show races, resource limits, speed, or a misread contract.
"""
