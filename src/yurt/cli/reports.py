"""A run as files for a CI system: JUnit XML, and one HTML page."""

import os
from pathlib import Path

import click

from yurt.base.errors import InputError
from yurt.cli import options
from yurt.model.results import FAILING, RunResult
from yurt.model.states import Status
from yurt.runs import wording
from yurt.store import logs
from yurt.store.store import Store

JUNIT_LOG_BYTES = 32 * 1024

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
report_flag = click.option("--report", type=_FILE, help="Write the run as one HTML page.")
flags = options.together(
    click.option("--junit", type=_FILE, help="Write the run as JUnit XML."), report_flag
)


def prepare(*files: Path | None) -> None:
    """Check the paths before a run, so that a wrong path does not show only at its end."""
    given = list(filter(None, files))
    if len({os.path.realpath(file) for file in given}) < len(given):
        raise InputError(f"--junit and --report both name {given[0]}; give each its own file")
    for file in given:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            _try_to_write(file)
        except OSError as error:
            raise InputError(f"cannot write {file}: {error.strerror}") from None


def _try_to_write(file: Path) -> None:
    """Leave the file as it is. A pipe is not tried, since its reader would see an end."""
    if not file.exists():
        file.touch()
        file.resolve().unlink()
    elif not file.is_fifo():
        file.open("ab").close()


def write(result: RunResult, junit: Path | None, report: Path | None) -> None:
    prepare(junit, report)  # A job may have cleared the folder.
    if junit:
        _save(junit, _junit(result))
    if report:
        from yurt.server.views.report import report_of

        with Store() as store:
            _save(report, report_of(store, result).encode(errors="replace"))


def _save(file: Path, content: bytes) -> None:
    try:
        file.write_bytes(content)
    except OSError as error:  # An error from `write` has no path.
        raise OSError(error.errno, error.strerror, file) from None


def _junit(result: RunResult) -> bytes:
    from xml.etree.ElementTree import Element, SubElement, indent, tostring

    suites, project = Element("testsuites"), logs.harmless(result.project)
    suite = SubElement(
        suites, "testsuite", name=project, timestamp=f"{result.started:%Y-%m-%dT%H:%M:%S}"
    )
    for job in result.jobs:
        seconds = sum(attempt.seconds or 0 for attempt in job.attempts)
        name, family = logs.harmless(job.name), logs.harmless(job.family)
        case = SubElement(suite, "testcase", name=name, classname=family, time=f"{seconds:.3f}")
        last, reason = job.attempts[-1] if job.attempts else None, job.reason or job.status
        if job.status in FAILING:
            message = logs.harmless(wording.ending(last) if last else reason)
            failure = SubElement(case, "failure", message=message)
            if last:
                failure.text = "\n".join(logs.tail(last.culprit.log, JUNIT_LOG_BYTES)[0])
        elif job.status is not Status.SUCCEEDED:
            SubElement(case, "skipped", message=logs.harmless(reason))
        if earlier := wording.earlier_causes(job.attempts[:-1]):
            SubElement(case, "system-out").text = f"before that: {earlier}"
    counts = {"tests": ".", "failures": "failure", "errors": "error", "skipped": "skipped"}
    suite.attrib |= {key: str(len(suite.findall(f"testcase/{tag}"))) for key, tag in counts.items()}
    suite.set("time", f"{result.seconds:.3f}")
    indent(suites)
    return bytes(tostring(suites, "utf-8", xml_declaration=True)) + b"\n"
