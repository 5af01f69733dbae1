"""The C family: what CUDA C and C99 share, and the C99 that a model is exported as."""
