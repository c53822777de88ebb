"""CSV and RTTM files as spreadsheets, editors and other tools save them."""

from pathlib import Path

import pytest

from sepcli.data.mixture_specs import read_mixture_specs
from sepcli.data.rttm import read_rttm
from sepcli.errors import SepcliError
from sepcli.tables import read_table
from tests.support import EXAMPLE

TURN = "SPEAKER x 1 0.5 2.0 <NA> <NA> alice <NA> <NA>\n"


@pytest.mark.parametrize("header", ["Mixture ID,Source 1 Gain", '"mixture_ID", "source_1_gain"'])
def test_header_is_normalized_and_a_title_that_mentions_it_is_skipped(header):
    Path("t.csv").write_text(f"Gains by mixture_ID\n{header}\nm,0.5\n")
    assert read_table(Path("t.csv"), "mixture_id") == {3: {"mixture_id": "m", "source_1_gain": "0.5"}}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("mixture_ID,source,path,gain\nc,1,mix.wav,1", "no column start"),
        ("mixture_ID,source,path,gain,start\nc,alice,mix.wav,1,0", "'alice'; expected an integer from 1"),
        ("mixture_ID,source,path,gain,start\nc,1.5,mix.wav,1,0", "'1.5'; expected an integer from 1"),
    ],
)
def test_invalid_conversation_reports_the_column(table, cause):
    Path("t.csv").write_text(table)
    with pytest.raises(SepcliError, match=cause):
        read_mixture_specs(Path("t.csv"), EXAMPLE, None)


def test_rttm_comments_and_other_record_types_are_ignored():
    Path("x.rttm").write_text(f";; note\n\nSPKR-INFO x 1 <NA> <NA> <NA> unknown alice <NA> <NA>\n{TURN}")
    assert read_rttm(Path("x.rttm")) == {"alice": [(0.5, 2.5)]}


@pytest.mark.parametrize(
    "data",
    [
        TURN.replace("alice", "Speaker 1").encode(),
        TURN.replace(" x ", " my call ").encode(),
        TURN.replace(" ", ",").encode(),
        TURN.lower().encode(),
        TURN.encode("utf-16"),
    ],
)
def test_malformed_rttm_is_an_error_and_not_other_turns(data):
    Path("x.rttm").write_bytes(data)
    with pytest.raises(SepcliError, match="line 1: expected SPEAKER"):
        read_rttm(Path("x.rttm"))
