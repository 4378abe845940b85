"""CUDA C++ for each primitive, with its launch geometry. Nothing here touches a GPU.

Sizes and strides are run-time arguments, so a kernel serves every shape of one structure.
"""
