"""Models as C source."""

from tensorkit.export.model import export_c

__all__ = ["export_c"]
