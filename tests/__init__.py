import os

# Before NumPy is imported: idle BLAS threads busy-wait and take CPU from the test servers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
