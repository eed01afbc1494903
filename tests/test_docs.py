import pathlib
import re

import chex
import jax
import pytest

ROOT = pathlib.Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_examples_run_and_give_finite_arrays(code, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(ROOT)
    names = {}
    exec(code, names)
    arrays = [value for value in names.values() if isinstance(value, jax.Array)]
    assert arrays
    chex.assert_tree_all_finite(arrays)


def test_no_example_builds_a_mesh_that_one_machine_confines():
    """`jax.make_mesh` refuses the devices of several GPU machines."""
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb"), ROOT / "README.md"]
    assert not [page.name for page in pages if "make_mesh(" in page.read_text("utf-8")]
