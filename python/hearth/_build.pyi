# The build writes this module, from python/_build.py.in.
VERSION: str
TORCH_VERSION: str
GPU_BACKEND: str
LIBRARY: str
