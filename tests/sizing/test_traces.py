import json

import pytest

import yurt
from yurt.base.units import GIB, MIB
from yurt.sizing.traces.table import TraceRow
from yurt.sizing.traces.trace import read_trace


@pytest.fixture
def read(tmp_path, monkeypatch):
    """A trace's rows, and the notices about it."""
    monkeypatch.chdir(tmp_path)

    def read(text):
        (tmp_path / "t").write_text(text)
        notices = []
        rows = read_trace(tmp_path / "t", notices.append)
        return rows, [each.removeprefix("t: ") for each in notices]

    return read


NEXTFLOW = """\
task_id|hash|native_id|name|status|exit|submit|duration|realtime|%cpu|peak_rss|peak_vmem|rchar|wchar
1|0a/111111|71|QC:INDEX|CACHED|0|2025-03-01 09:00:00.120|3s|450ms|98.0%|512 KB|9 MB|1 MB|0
2|0b/222222|72|ALIGN (s1 (lane 2))|COMPLETED|0|2025-03-01 09:00:04.000|2h|1h 2m 3s|390.1%|1.5 GB|3 GB|8 GB|1 GB
3|0c/333333|73|ALIGN (s2)|FAILED|137|2025-03-01 09:00:04.100|5m|4m 2s|-|-|-|-|-
5|0d/444444|75|ALIGN (s2)|COMPLETED|0|2025-03-01 09:06:00.000|1d 2h|1d 1h|380.0%|3 GB|5 GB|9 GB|2 GB
6|0e/555555|76|TOUCH (1)|COMPLETED|0|2025-03-02 11:00:00.000|1.5s|0ms|0.0%|0|0|0|0
4|0f/666666|-|REPORT|ABORTED|-|2025-03-02 11:00:01.000|-|-|-|-|-|-|-
""".replace("|", "\t")
TASKS = [
    TraceRow("QC:INDEX", None, None, MIB // 2, 0.45),
    TraceRow("ALIGN", None, None, 1536 * MIB, 3723),
    TraceRow("ALIGN", None, None, 3 * GIB, 90_000),
]


def test_nextflow_counts_what_completed_and_says_what_did_not(read):
    assert read(NEXTFLOW) == (
        TASKS,
        [
            "left out 3 of 6 rows: 1 FAILED, whose peak does not show the need; "
            "1 with no peak_rss measured; 1 ABORTED, whose peak does not show the need"
        ],
    )


@pytest.mark.parametrize(
    "text",
    [
        NEXTFLOW.replace("\t", ","),
        NEXTFLOW.replace("\t", ";").replace("1.5 GB", "1,5 GB").replace("COMPLETED", "Completed"),
        "Run of March, by name\n\n" + NEXTFLOW.replace("peak_rss", "Peak RSS"),
        NEXTFLOW + "7\t1a/777777\t77\tALIGN (s3)\tCOMPL",
        NEXTFLOW + NEXTFLOW.replace("COMPLETED", "CACHED"),
    ],
)
def test_nextflow_as_it_is_saved_joined_or_still_being_written(read, text):
    assert read(text)[0] == TASKS


def test_raw_nextflow_is_bytes_and_milliseconds(read):
    text = "process,name,exit,memory,realtime,peak_rss\nA,x,137,1024,5,1000\nA,x,0,2048,1500,1800\n"
    assert read(text)[0] == [TraceRow("A", None, 2048, 1800, 1.5)]


@pytest.mark.parametrize(
    "text",
    [
        'name\tscript\tpeak_rss\nA (1)\t\n  "$x" \\\n\n  "y\n  \t1 MB\nB\tls\t2 MB\n',
        'name\tpeak_rss\tscript\nA (1)\t1 MB\t\n  "$x" \\\n  "y\nB\t2 MB\tls\n  pwd\n',
    ],
)
def test_a_script_spreads_over_lines(read, text):
    assert [(row.job, row.peak_bytes) for row in read(text)[0]] == [("A", MIB), ("B", 2 * MIB)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task_id\tname\trss\n", "'peak_rss' is missing; add it to trace.fields"),
        ("name,peak_rss\nA,lots\n", "row 2: peak_rss is 'lots'"),
        ("name,peak_rss\nA (x,y),1 MB\n", "row 2: 3 cells under 2 columns; does a tag"),
        ("name,status,peak_rss\nA,DONE,1 MB\n", "row 2: status is 'DONE'"),
        ("name,status,peak_rss\nA,COMPLETED,-\n", "no task can be replayed: 1 with no peak_rss"),
        ("job;peak_bytes;seconds\na;5000;3.600\n", "row 2: seconds is '3.600'.*3600 or 3.6000"),
        ("job;peak_bytes;seconds\na;1;2.5\na;1;2,5\na;1;3,600\n", "row 4: seconds is '3,600'"),
        ("job,peak_bytes,seconds\na,3.600,2.5\n", "row 2: peak_bytes is '3.600'.*not whole"),
        ("Title\n\njob,peak_bytes\na,1\n,5\nb,1\n", "row 5: job is empty"),
    ],
)
def test_a_refusal_names_the_cause(read, text, message):
    with pytest.raises(yurt.InputError, match=message):
        read(text)


def test_an_ignored_column_is_named(read):
    assert read(",job,peak_bytes,Secs,Host,\n0,a,5,2,x,\n") == (
        [TraceRow("a", None, None, 5, None)],
        [
            "ignored column 1, which has no name",
            "ignored the column 'Secs'; did you mean seconds?",
            "ignored the column 'Host'",
        ],
    )


@pytest.mark.parametrize(
    ("rows", "seconds"),
    [
        ("a;1.500.000;3.600", 3600),
        ("a;1,500,000;3.600", 3.6),
        ("a;1,500,000;3,600", 3600),
        ("a;1.500;3.600", 3600),
        ("a;1;3.600\nb;1;2,5", 3600),
        ("a;1;3,600\nb;1;2,5", 3.6),
        ("a;1;3.600\nb;1;0.250", 3.6),
        ("a;1;3.600\nb;1;7200", 3.6),
        ("a;1.500.000;3.600\nb;1;2.5", 3.6),
    ],
)
def test_an_ambiguous_number_is_read_like_the_others(read, rows, seconds):
    trace, notices = read(f"job;peak_bytes;seconds\n{rows}\n")
    assert (trace[0].seconds, notices) == (seconds, [])


def test_commas_between_cells_mean_decimal_points_unless_the_numbers_differ(read):
    rows, notices = read("job,peak_bytes,seconds\na,5000,3.600\n")
    assert rows[0].seconds == 3.6
    assert notices == ["read seconds like '3.600' as 3.6, since commas separate the cells"]
    assert read("job,peak_bytes,seconds\na,1.500.000,3.600\n")[0][0].seconds == 3600


THREE = "job,peak_bytes,seconds\na,100,10\na,200,20\nb,600,5\n"


@pytest.mark.parametrize(
    "total",
    ["Total,900,35", "TOTAL:,900,", "Grand total,600,35", "Sum,,35", ",900,35", "Yhteensä,900,35"],
)
def test_a_last_row_that_sums_the_others_is_no_task(read, total):
    assert read(THREE + total) == (
        read(THREE)[0],
        ["left out row 5, which is a total of other rows"],
    )


@pytest.mark.parametrize(
    "rows",
    [
        "a,100,10\na,200,20\na Total,300,30\nb,600,5\nb Total,600,5\nGrand Total,900,35",
        "Total,900,35\na,100,10\na,200,20\nb,600,5",
    ],
)
def test_subtotals_and_a_total_on_top_are_no_tasks(read, rows):
    assert read(f"job,peak_bytes,seconds\n{rows}")[0] == read(THREE)[0]


def test_a_job_named_total_counts(read):
    rows, notices = read(THREE + "total,900,7\nc,50,1\n")
    assert ([row.job for row in rows], notices) == (["a", "a", "b", "total", "c"], [])
    rows, notices = read(THREE + "total,70,7\n")
    assert rows[-1] == TraceRow("total", None, None, 70, 7)
    assert notices == ["row 5, 'total', counts as a task: it is not the sum of the others"]


def test_replay_compares_only_with_real_requests_and_keeps_json_clean(work):
    (work / "trace.txt").write_text(NEXTFLOW)
    assert "no requests to compare with" in work.yurt("sizes", "replay", "trace.txt").stdout
    done = work.yurt("sizes", "replay", "trace.txt", "--json")
    result = json.loads(done.stdout)
    assert (result["tasks"], result["tasks_without_request"]) == (3, 3)
    assert "left out 3 of 6 rows" in done.stderr
    (work / "trace.txt").write_text("name\tmemory\tpeak_rss\trealtime\nA\t8 GB\t2 GB\t2h\n")
    assert "against 12.0 as requested\n" in work.yurt("sizes", "replay", "trace.txt").stdout


def test_jobs_that_look_alike(read):
    rows, notices = read("job,peak_bytes\ncafé,1\ncafe\u0301,5\nCafé,2\n")
    assert [row.job for row in rows] == ["café", "café", "Café"]
    assert notices == ["'café' and 'Café' count as two jobs; spell them alike if they are one"]


def test_the_usual_words_for_unknown(read):
    assert read("job,input_bytes,peak_bytes,seconds\na,NA,5,n/a\n")[0] == [
        TraceRow("a", None, None, 5, None)
    ]
