"""How a fused group becomes launches: its recipe, and the kernels of each kind of group."""
