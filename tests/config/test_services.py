"""The key `services`, and how their sizes share what there is."""

from pathlib import Path

import pytest

from yurt.base.errors import InputError
from yurt.base.units import MIB
from yurt.config.load import load, parse_project
from yurt.model.specs import Check
from yurt.sizing.rewrite import write_sizes

FILE = """
workers:
  tested:
    services:
      db: {image: "pg:${{ matrix.pg }}", ports: {sql: 5432}, memory: 100MB, env: {A: "1"}}
jobs:
  a:
    worker: tested
    memory: 200MB
    matrix: {pg: [16, 17]}
    services: {db: {env: {B: "2"}}, cache: {run: ./cache}}
    run: x
"""


def parse(text):
    return parse_project(text, Path("yurt.yaml"), {})


def test_a_job_adds_to_its_workers_services():
    db, cache = parse(FILE).jobs["a[pg=17]"].worker.services.values()
    assert (db.worker.image, db.worker.env, db.command) == ("pg:17", {"A": "1", "B": "2"}, ())
    assert (db.ready, cache.ready) == (Check(port="sql"), None)


@pytest.mark.parametrize(
    ("services", "message"),
    [
        ("{db: {memory: 1GB}}", "service db: give it 'run', 'image' or both"),
        ("{db: {run: x, ports: {sql: 5432}}}", "listen on \\$YURT_PORT_SQL"),
        ("{db: {image: pg, ports: ['5432:5432']}}", "as in 'ports: {main: 5432}'"),
        ("{db: {image: pg, environment: {A: b}}}", "write them under 'env'"),
        ("{db: {run: x, ports: [a], ready: {tcp: b}}}", "'b' is not under 'ports'"),
        ("{my-db: {run: x}}", "'my-db' cannot name a service"),
        ("[postgres:17]", "expected a mapping"),
    ],
)
def test_faults(services, message):
    with pytest.raises(InputError, match=message):
        parse(f"jobs: {{a: {{run: x, services: {services}}}}}")


def test_a_pool_has_none():
    with pytest.raises(InputError, match="only a job can have"):
        parse("{workers: {w: {services: {db: {run: x}}}}, pools: {p: {worker: w, run: x}}}")


def test_a_services_size_and_place_are_not_part_of_its_jobs_work():
    def job(text):
        return parse(text).jobs["a[pg=16]"]

    assert job("# Moved.\n" + FILE).fingerprint() == job(FILE).fingerprint()
    assert job(FILE.replace("100MB", "1GB")).work_fingerprint() == job(FILE).work_fingerprint()
    assert job(FILE.replace("./cache", "x")).work_fingerprint() != job(FILE).work_fingerprint()


def test_advice_is_written_to_the_services_own_size(tmp_path):
    (file := tmp_path / "yurt.yaml").write_text(FILE)
    write_sizes(load(file), {"a[pg=16]/db": 150 * MIB})
    assert file.read_text() == FILE.replace("100MB", "150MB")
