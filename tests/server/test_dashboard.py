"""The pages in Chromium. With YURT_TEST_PICTURES set to a folder, it keeps pictures of them."""

import os
import shutil
from urllib.parse import urlencode

import jsonschema
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from tests.rigs.http import request
from tests.rigs.needs import need_programs, until
from tests.rigs.workspace import await_file, hog

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cgroups")]

MARKUP = '<img src=x onerror="document.title=1">'
# Keeps a core busy while there is a flag, for a minute at most.
LOADED = "timeout 60 sh -c 'while [ -e busy ]; do :; done'; exec sleep 3000"


@pytest.fixture
def page():
    need_programs("chromium")
    # Chromium's own calls home go to names that do not resolve.
    quiet = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page(viewport={"width": 1100, "height": 620})
        page.requested, errors = [], []
        page.on("request", lambda each: page.requested.append(each.url))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        yield page
        browser.close()
    assert errors == []


def look(page, name):
    """In light and dark and on a phone, nothing may stick out."""
    backgrounds = set()
    for scheme, width in (("dark", 375), ("light", 1100)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 620})
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        if folder := os.environ.get("YURT_TEST_PICTURES"):
            page.screenshot(path=f"{folder}/{name}-{scheme}.png")
    assert len(backgrounds) == 2


def test_a_run_its_timeline_and_its_sizes(work, page):
    jobs = {
        "compile": {"memory": "100MB", "run": hog(300, "sleep 0.8")},
        "lint": {"run": "sleep 0.5; exit 3"},
        "test": {
            "needs": "compile",
            "matrix": {"suite": ["unit", "system"]},
            "run": hog(60, "sleep 0.6"),
        },
        "publish": {"needs": ["lint", "test"], "run": "true"},
    }
    work.write(f"project: shop\njobs: {jobs}")
    work.run()
    url = work.serve().url
    page.goto(url)
    page.get_by_role("link", name="Run 1").click()
    compiling = page.locator(".job", has_text="compile")
    assert compiling.locator("rect").evaluate_all("all => all.map(each => each.classList[0])") == [
        "oom",
        "oom",
        "ok",
    ]
    expect(page.locator(".job", has_text="publish")).to_contain_text("lint failed")
    look(page, "run")
    compiling.get_by_role("link", name="sizes").click()
    assert page.locator("rect.size").evaluate_all(
        "all => all.map(each => Math.round(each.getAttribute('height')))"
    ) == [24, 48, 96]
    look(page, "sizes")
    assert all(each.startswith(url) for each in page.requested)


def test_logs_are_live_and_what_users_write_stays_text(work, page):
    work.jobs(**{MARKUP: {"run": f"echo '{MARKUP}'; {await_file('go')}; echo '</pre>{MARKUP} é'"}})
    running, url = work.start("run"), work.serve().url
    until(lambda: work.yurt("logs", MARKUP).stdout)
    page.goto(f"{url}/ui/runs/1")
    expect(page.locator("strong")).to_have_text(MARKUP)
    page.get_by_role("link", name="Attempt 1").click()
    expect(page.locator("pre")).to_have_text(MARKUP)
    (work / "go").touch()
    expect(page.locator("pre")).to_have_text(f"{MARKUP}\n</pre>{MARKUP} é")
    assert (page.locator("main img").count(), work.finish(running).returncode) == (0, 0)
    look(page, "log")


def test_a_local_pool_follows_its_load_and_shows_it(work, page):
    (work / "busy").touch()
    checks = {'odd"\n<b>': {"query": "q", "above": 1}}
    work.pools(
        {"a": {"run": "true"}},
        render={
            "run": LOADED,
            "cpu": 0.2,
            "scale": {
                "min": 1,
                "max": 3,
                "cooldown": "1s",
                "stabilization": "1s",
                "cpu": {"target": 50},
            },
        },
        blind={"run": "sleep 3000", "scale": {"max": 2, "checks": checks}},
    )
    work.run()
    url = work.serve("--autoscaler-evaluation-interval=0.3").url
    work.await_members("render", state=["ready"] * 3)
    (work / "busy").unlink()
    work.await_members("render", state=["ready"])
    page.goto(url)
    expect(page.locator("main")).to_contain_text("<b> is not known: there is no Prometheus")
    look(page, "overview")
    page.get_by_role("link", name="render").first.click()
    expect(page.locator("polyline")).to_have_count(2)
    expect(page.locator("table")).to_contain_text("1 → 3")
    look(page, "scaling")

    samples = {
        (each.name, *each.labels.values()): each.value
        for family in text_string_to_metric_families(request("GET", f"{url}/metrics").text)
        for each in family.samples
    }
    assert (samples["yurt_pool_members", "render", "ready"], samples["yurt_runs", "succeeded"]) == (
        1,
        1,
    )
    described = request("GET", f"{url}/api/openapi.json").json
    query = urlencode({"job": "a", "project": work.path, "group": "render"})
    for path, item in described["paths"].items():
        answer = request("GET", f"{url}{path.format(run=1)}?{query}").json
        assert answer
        jsonschema.validate(
            answer,
            item["get"]["responses"]["200"]["content"]["application/json"]["schema"]
            | {"components": described["components"]},
        )
