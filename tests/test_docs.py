import os
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_code_blocks_run_in_order(page, request, monkeypatch, tmp_path):
    """The blocks hold assertions of their own. One in C is the file that its first line names.
    The project's own commands are for `.ci/run`, from which this test is run."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    # Dask sets variables for its workers in this process.
    (environment := mock.patch.dict(os.environ)).start()
    request.addfinalizer(environment.stop)
    if page.name == "cuda.md":
        request.getfixturevalue("cuda")
    namespace = {"__name__": "manual"}
    for language, block in BLOCK.findall(page.read_text("utf-8")):
        assert language in ("python", "c", "sh", "text")
        if language == "python":
            exec(compile(block, page.name, "exec"), namespace)
        elif language == "c":
            Path(block.split()[1]).write_text(block)
        elif language == "sh" and not re.search(r"tools/run\.py|pip install", block):
            subprocess.run(["sh", "-ec", block], check=True, timeout=120)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    text = BLOCK.sub("", page.read_text("utf-8"))
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)[#)]", re.sub(r"`[^`\n]*`", "", text))
    assert [target for target in targets if not (page.parent / target).exists()] == []
