"""The manual: its examples run, and what it names exists."""

import functools
import os
import pathlib
import re
import shlex
import subprocess
import sys

import jax
import numpy as np
import pytest

from benchmarks import chart
from jaxdsa._src.commands.cli import _COMMANDS, new_app
from jaxdsa._src.models.families import _FAMILIES

ROOT = pathlib.Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = {
    page: page.read_text("utf-8")
    for page in [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.S)


def prose(page):
    return re.sub(r"```.*?```", "", PAGES[page], flags=re.S)


def with_four_chats(script):
    assert "seq 100 |" in script
    return script.replace("seq 100 |", "seq 4 |")


EXAMPLES = [
    pytest.param(
        code,
        id=f"{page.stem}-{number}",
        marks=[pytest.mark.transformers] if MODEL in code else [],  # It downloads the model.
    )
    for page in PAGES
    for number, code in enumerate(blocks(page, "python"))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_examples_run_and_give_finite_arrays(code, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    if "chats.jsonl" in code:
        writes_chats = blocks(ROOT / "docs/getting-started.md", "sh")[0]
        subprocess.run(with_four_chats(writes_chats), shell=True, check=True)
    names = {}
    exec(code.replace("lora=16", "lora=16, steps=1, seq_len=64, sample_tokens=0"), names)
    for name, value in names.items():
        if isinstance(value, jax.Array):
            assert np.isfinite(value).all(), name


@pytest.mark.transformers
def test_the_readmes_commands_run_from_a_wheel_outside_the_checkout(tmp_path):
    """They are only cut short. The dependencies are those of this environment."""
    site = tmp_path / "site"
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", site, ROOT
    subprocess.run([sys.executable, *install], check=True)
    script = with_four_chats(blocks(README, "sh")[1])
    script = script.replace(" --out ", " --steps 1 --seq-len 64 --sample-tokens 0 --out ")
    script = script.replace(" --prompt ", " --max-new-tokens 2 --prompt ")
    paths = {"PYTHONPATH": str(site), "PATH": f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    environment = os.environ | paths | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    script = re.sub(r"^(jaxdsa (train|generate) .*)", r"\1 --cache cache", script, flags=re.M)
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, check=True)
    written = {file.name for file in (tmp_path / "tuned").iterdir()}
    assert {"config.json", "model.safetensors.index.json", "tokenizer.json"} <= written


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\(([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def test_links_and_anchors_resolve():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_the_readme_or_the_kernels_index_links_to_every_page():
    indexes = README, ROOT / "docs/kernels/README.md"
    assert not set(PAGES) - {README} - {target for x in indexes for target, _ in links(x)}


def test_the_pages_that_the_code_mentions_exist():
    folders = "jaxdsa", "benchmarks", "tests", "notebooks"
    files = [x for folder in folders for x in (ROOT / folder).rglob("*.*py*") if x.suffix != ".pyc"]
    mentioned = {x for file in files for x in re.findall(rb"docs/[\w/-]+\.md", file.read_bytes())}
    assert not [name for name in mentioned if not (ROOT / name.decode()).exists()]


@functools.cache
def flags_of(command):
    app = new_app()
    arguments = app[command].assemble_argument_collection(default_parameter=app.default_parameter)
    return {name for argument in arguments for name in argument.names if name.startswith("--")}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z\d-]*", text))


def test_every_flag_that_the_manual_names_exists():
    known = {"--help"}.union(*map(flags_of, _COMMANDS))
    scripts = [*ROOT.glob("benchmarks/*/*.py"), ROOT / "tests/conftest.py"]
    of_scripts = {x for file in scripts for x in re.findall(r'"(--[\w-]+)"', file.read_text())}
    for page in PAGES:
        is_for_developers = page.name in ("benchmarks.md", "development.md")
        allowed = known | of_scripts | {"--tool"} if is_for_developers else known
        for span in re.findall(r"`([^`]+)`", prose(page)):
            if span.startswith("jaxdsa ") and span.split()[1] in _COMMANDS:
                assert flags_in(span) <= flags_of(span.split()[1]) | {"--help"}, (page.name, span)
            elif span.startswith("--"):
                assert flags_in(span) <= allowed, (page.name, span)


def test_the_manual_names_every_flag():
    flags = set().union(*map(flags_of, _COMMANDS)) - {"--files"}  # Those are positional.
    missing = flags - flags_in("".join(PAGES.values()))
    assert not missing


def test_the_table_of_families_has_every_model_type():
    listed = re.findall(r"`(\w+)`", PAGES[ROOT / "docs/reference/families.md"])
    assert not {name.removesuffix("_text") for name in _FAMILIES} - set(listed)


def test_the_commands_that_it_shows_parse():
    scripts = "".join(script for page in PAGES for script in blocks(page, "sh"))
    commands = re.findall(r"^(?:srun )?jaxdsa ([^>\n]*)", scripts.replace("\\\n", ""), re.M)
    assert len(commands) > 10
    app = new_app()
    for command in commands:
        app.parse_args(shlex.split(command), exit_on_error=False, print_error=False)


def test_the_benchmarks_that_it_names_exist():
    modules = re.findall(r"-m (benchmarks[\w.]+\w)", "".join(PAGES.values()))
    assert modules
    assert not [x for x in modules if not (ROOT / f"{x.replace('.', '/')}.py").exists()]


def test_the_readme_and_the_chart_repeat_the_benchmarks_figures():
    figures = set(re.findall(r"\d[\d,.]*\d", PAGES[ROOT / "docs/benchmarks.md"]))
    drawing = (ROOT / "docs/benchmarks.svg").read_text("utf-8")
    assert len(chart.table()) > 10
    for work, ours, theirs, peer in chart.table():
        assert {ours, theirs} <= figures, work
        assert f"{ours} ms, {peer} {theirs}" in drawing, "Run `python -m benchmarks.chart`."


def test_no_example_builds_a_mesh_that_one_machine_confines():
    """`jax.make_mesh` refuses the devices of several GPU machines."""
    pages = [*PAGES, *ROOT.glob("notebooks/*.ipynb")]
    assert not [page.name for page in pages if "make_mesh(" in page.read_text("utf-8")]
