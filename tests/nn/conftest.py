import pytest

pytest.register_assert_rewrite("tests.nn.reference")


@pytest.fixture
def path(tmp_path):
    """Where to save a model, in a folder that holds nothing else."""
    pytest.importorskip("safetensors")
    return tmp_path / "model.safetensors"
