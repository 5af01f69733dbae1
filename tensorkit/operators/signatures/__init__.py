"""Signatures of paths: the words, the kernels that walk them, and the operators."""
