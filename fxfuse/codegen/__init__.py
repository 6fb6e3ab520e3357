"""The kinds of kernel, one folder each, behind the protocol of `kernel.py`. Nothing here knows about FX."""
