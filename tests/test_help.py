"""`--help` of every command, and counts in messages."""

import re
from pathlib import Path

import pytest

from sepcli.cli.app import COMMANDS, MODEL_COMMANDS
from tests.support import EXAMPLE, ROOT, imports_torch, run_cli


@pytest.mark.parametrize("command", ["", *COMMANDS, *(f"models {name}" for name in MODEL_COMMANDS)])
def test_help_has_an_example_and_no_python_notation(command):
    text = run_cli(*command.split(), "--help").stdout
    assert re.search(rf"Examples?:.*sepcli {command}", text, re.DOTALL)
    assert not re.search(r"<(list|str|path|int|float|tuple)\b|[<>]=", text)
    assert not re.search(r"\.\.\.[\]}]\.\.\.|[a-z]\.\.\.$", text, re.MULTILINE)  # doubled or truncating


def test_help_spells_out_ranges():
    assert "4000 to 768000" in " ".join(run_cli("stream", "--help").stdout.split())
    assert "[at least 1]" in " ".join(run_cli("separate", "--help").stdout.split())


def test_no_message_puts_a_variable_count_before_speakers():
    """Such a count goes through `format_count`. Upper-case constants are never 1."""
    pattern = re.compile(r"\{[a-z_][^{}]*\} speakers\b")
    assert not [path for path in ROOT.glob("sepcli/**/*.py") if pattern.search(path.read_text())]


def test_a_count_of_one_is_singular():
    Path("one.csv").write_text(f"mixture_ID,source_1_path,source_1_gain\nx,{EXAMPLE / 'cards.wav'},1\n")
    Path("speech/alice").mkdir(parents=True)
    Path("speech/alice/x.wav").write_bytes((EXAMPLE / "cards.wav").read_bytes())
    Path("speech/notes.txt").write_text("no audio")
    messages = "".join(
        [
            run_cli("mix", "one.csv").stderr,
            run_cli("mix", "one.csv", "--speakers", 2, status=1).stderr,
            run_cli("mix", "speech", status=1).stderr,
            run_cli("denoise", "speech", "--model", "wiener").stderr,
        ]
    )
    assert "wrote 1 mixture to" in messages and "ignored 1 file not" in messages
    assert not re.search(r"\b1 [a-z]{3,}s\b", messages)


def test_help_does_not_import_torch():
    assert not imports_torch("--help")
