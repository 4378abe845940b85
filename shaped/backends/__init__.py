"""Backends run primitives on buffers. They never see tensors or tapes."""
