from tensorkit.testing import device  # noqa: F401
