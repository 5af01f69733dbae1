import json
import sys

import pytest

KINDS = ["text", "bytes", "header", "description"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_mutated_shapes_and_model_files_are_read_correctly_or_refused_clearly(run_python):
    script = f"""
        import runpy, sys
        sys.argv[1:] = [*{KINDS}, "--count=400"]
        runpy.run_module("tests.fuzz.readers", run_name="__main__")
    """
    outcomes = json.loads(run_python(script).stdout)
    assert all(outcomes[f"{kind} read"] and outcomes[f"{kind} refused"] for kind in KINDS)
