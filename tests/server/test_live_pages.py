"""Pages that stay open while things change."""

import json
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.rigs.browser import MARKUP, chromium, follow, look, new_page
from tests.rigs.http import request
from tests.rigs.needs import need_programs, until
from tests.rigs.pools import PoolWorkspace
from tests.rigs.workspace import await_file

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), pytest.mark.usefixtures("cgroups")]

QUICKLY = "--autoscaler-evaluation-interval=0.2"
SELECTED = "getSelection().toString()"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
def page(browser):
    with new_page(browser, viewport={"width": 1200, "height": 600}) as page:
        yield page


def test_a_log_is_followed_at_any_speed_and_can_be_read_whole(work, page):
    steps = [
        r"seq 3000; printf 'a: 1%%\nb: 1%%\n'",
        r"printf '\033[2Aa: done\nb: done\n'",
        "seq 10001 25000",
        "seq 1000001 3000000; echo the end",
    ]
    work.jobs(a={"run": "\n".join(f"{await_file(f'go{at}')}; {x}" for at, x in enumerate(steps))})
    running, url = work.start("run", "--output=none"), work.serve().url
    until(lambda: request("GET", f"{url}/api/runs/1/log?job=a").status == 200)
    page.goto(f"{url}/ui/runs/1/log?job=a")
    expect(page.locator("#why-empty")).to_contain_text("Nothing has been printed yet")
    (work / "go0").touch()
    expect(page.get_by_text("b: 1%")).to_be_in_viewport()
    (work / "go1").touch()
    expect(page.locator("#log")).to_contain_text("2999\n3000\na: done\nb: done")

    # A reader who scrolls up and selects a line is not disturbed, and the log goes on.
    line = page.get_by_text("2500", exact=True)
    line.scroll_into_view_if_needed()
    line.select_text()
    place = line.bounding_box()
    (work / "go2").touch()
    expect(page.locator("#log")).to_contain_text("24999\n25000")
    assert page.evaluate(SELECTED).strip() == "2500"
    assert line.bounding_box() == pytest.approx(place, abs=1)
    page.evaluate("getSelection().empty(); log.scrollTop = log.scrollHeight")
    (work / "go3").touch()
    expect(page.get_by_text("the end")).to_be_in_viewport()
    expect(page.locator("h1")).to_have_text("a succeeded")
    assert page.locator("#log > span").count() < 12000
    assert work.finish(running).returncode == 0

    page.set_viewport_size({"width": 360, "height": 500})
    page.goto(f"{url}/ui/runs/1/log?job=a&attempt=1")
    expect(page.get_by_text("the end")).to_be_in_viewport()
    first = int(page.locator("#log > span").first.inner_text())
    follow(page, "Earlier output")
    assert page.locator("#log").inner_text().split()[-3:] == [str(first - 1), "Later", "output"]
    follow(page, "Start")
    expect(page.locator("#log > span").first).to_have_text("1")
    assert request("GET", f"{url}/ui/runs/1/log.txt?job=a").text == work.show().log("a")


def test_a_refresh_keeps_the_focus_the_selection_and_the_scroll_position(work, page):
    work.jobs(
        gate={"run": f"{await_file('go')}; exit 1"},
        done={"run": "true"},
        after={"needs": ["done", "gate"], "run": "true"},
        many={"matrix": {"n": list(range(45))}, "run": "true"},
    )
    running, url = work.start("run"), work.serve().url
    until(lambda: len(request("GET", f"{url}/api/jobs?status=succeeded").json) == 46)
    page.goto(f"{url}/ui/runs/1")
    expect(page.locator("#job-after p")).to_have_text("waits for gate")
    page.get_by_label("Job's name").fill("half typed")
    link = page.get_by_role("link", name="many[n=20]")
    link.select_text()
    link.focus()
    place = link.bounding_box()
    assert page.evaluate("scrollY") > 0
    (work / "go").touch()
    expect(page.locator(".failure h3")).to_have_text("gate")  # It comes in above.
    expect(link).to_be_focused()
    assert page.evaluate(SELECTED) == "many[n=20]"
    assert link.bounding_box()["y"] == pytest.approx(place["y"], abs=1)
    expect(page.get_by_label("Job's name")).to_have_value("half typed")
    work.finish(running)

    follow(page, "Next")
    expect(page.locator("#timeline tbody th")).to_have_text([f"many[n={n}]" for n in range(22, 45)])


def test_a_page_says_when_it_has_lost_the_server(work, page):
    server = work.serve()
    page.goto(server.url)
    server.send_signal(signal.SIGSTOP)
    expect(page.get_by_role("alert")).to_contain_text("it does not answer. This page is as of")
    server.kill()
    expect(page.get_by_role("alert")).to_contain_text("it cannot be reached")
    look(page, "lost")
    work.yurt("exec", "--", "true")
    work.serve(listen=server.url.removeprefix("http://"))
    expect(page.locator("#run-1")).to_be_visible()
    expect(page.get_by_role("alert", include_hidden=True)).to_be_empty()


def test_a_page_says_when_its_sign_in_has_expired(work, page):
    work.env["YURT_TOKEN"] = "the first token"
    server = work.serve()
    page.goto(server.url.replace("//", "//me:the%20first%20token@") + "/ui")
    server.kill()
    work.finish(server)
    work.env["YURT_TOKEN"] = "the second token"
    work.serve(listen=server.url.removeprefix("http://"))
    expect(page.get_by_role("alert")).to_contain_text("Your sign-in has expired")


def test_a_run_that_has_ended_tells_who_had_the_card_while_it_was_queued(work, page):
    work.env["YURT_CAPACITY_GPU"] = "card-a"
    work.submit(f"echo >began; {await_file('go')}", "--gpu=1", "--name=train")
    work.read("began")
    work.submit("true", "--gpu=1", "--name=score")
    until(lambda: "waits for 1 gpu" in work.yurt("top").stdout)
    (work / "go").touch()
    work.yurt("wait")
    page.goto(f"{work.serve().url}/ui")
    expect(page.locator("#run-2")).to_contain_text("score: sh -c true")
    follow(page, "Run 2")
    expect(page.locator("#queue-wait")).to_contain_text("waits for 1 gpu")
    expect(page.locator("#queue-wait")).to_contain_text("train")


def test_the_queue_has_its_order_its_estimates_and_who_holds_the_card(work, page):
    work.env |= {"YURT_CAPACITY_GPU": "card-a", "YURT_CAPACITY_LICENCE": "3"}
    lasting = f"{await_file('go')}; sleep 0.2"  # The critical path leaves out a wait below 50 ms.
    work.jobs(
        train={"gpu": 1, "resources": {"licence": 2}, "run": f"echo >began; {lasting}"},
        score={"gpu": 1, "run": lasting},
    )
    url = work.serve().url
    first = work.start("run")  # Estimates go by earlier runs.
    until(lambda: "waits for 1 gpu" in request("GET", f"{url}/api/runs/1").text)
    (work / "go").touch()
    work.finish(first)
    page.goto(f"{url}/ui/runs/1")
    assert sorted(page.locator("#chain a").all_inner_texts()) == ["score", "train"]
    expect(page.locator("#timeline")).to_contain_text("for room, lastly for gpu")
    for name in ("go", "began"):
        (work / name).unlink()
    work.yurt("run", "--detach", "train")
    work.read("began")
    work.yurt("run", "--detach", "score")
    work.submit(f"echo '{MARKUP}'", "--after=3")
    work.yurt("run", "--detach", "--priority=5", "score")

    page.goto(f"{url}/ui")
    follow(page, "Queue")
    expect(page.locator("#capacity li")).to_contain_text(["1 of 2 cores", "2 of 3 licence"])
    expect(page.locator("#capacity")).to_contain_text("1 of 1 gpu")
    expect(page.locator("#holder-2-train")).to_contain_text("2 licence, 1 gpu (card-a)")
    expect(page.locator("#waiter-list")).to_contain_text("waits for 1 gpu")
    expect(page.locator("#queue-list a")).to_have_text(["Run 5", "Run 3", "Run 4"])
    expect(page.locator("#queued-5 td").nth(4)).to_have_text(re.compile(r"\d s|a moment"))
    expect(page.locator("#queued-4")).to_contain_text("after run 3")
    look(page, "queue")
    page.goto(f"{url}/ui/runs/3")
    expect(page.locator("#queued")).to_contain_text("It is number 2 in the queue, and should start")
    expect(page.locator(".facts")).not_to_contain_text("started")
    look(page, "queued")
    (work / "go").touch()
    expect(page.locator("#job-score")).to_contain_text("given 1 gpu (card-a)")
    expect(page.locator(".facts")).to_contain_text("queued for")
    assert work.yurt("wait").returncode == 0


def test_killed_and_resumed_runs_and_builds_are_marked(work, page):
    need_programs("cc")
    work.jobs(a={"run": "true"}, b={"needs": "a", "run": f"echo >began; {await_file('go')}"})
    running, url = work.start("run"), work.serve().url
    work.read("began")
    running.kill()
    work.finish(running)
    (work / "a.c").write_text("int a;")
    work.build("cc", "-c", "a.c")
    page.goto(f"{url}/ui?status=failed")
    expect(page.locator("tbody .state")).to_have_text(["failed", "killed"])
    page.goto(f"{url}/ui/runs/1")
    expect(page.locator("#killed")).to_contain_text("yurt run --resume --run 1")
    look(page, "killed")
    (work / "go").touch()
    work.run("--resume")
    page.reload()
    expect(page.locator("h1 .state")).to_have_text(["succeeded", "resumed"])
    expect(page.locator("#job-a")).to_contain_text("done before the resume")
    expect(page.locator("#saved")).to_contain_text("The resume kept 1 finished job")
    page.goto(f"{url}/ui?status=failed&project={work.path.name.upper()}")
    expect(page.locator("#run-1")).to_contain_text("failed before the resume")
    page.goto(f"{url}/ui?project=shed")
    expect(page.locator(".empty")).to_contain_text("No project has")
    page.goto(f"{url}/ui/runs/2")
    expect(page.locator("h1 .state")).to_have_text(["succeeded", "build"])
    expect(page.locator(".facts code")).to_have_text("cc -c a.c")
    expect(page.locator("#build")).to_contain_text("The build used at most")
    look(page, "build")


def test_what_was_waited_for_is_still_shown_after_a_cancel(work, page):
    work.env["YURT_CAPACITY_CPU"] = "2"
    work.jobs(
        holder={"cpu": 2, "run": "echo >began; sleep 3000"},
        starved={"run": "true"},
    )
    holder, url = work.start("run", "holder"), work.serve().url
    work.read("began")
    starved = work.start("run", "starved")
    why = "waits for 1 CPU; 0 is free, and other yurt processes hold 2: holder (run 1) 2 CPU"
    until(lambda: work.show().jobs.get("starved", {}).get("reason") == why)
    page.goto(f"{url}/ui/runs/1")
    expect(page.locator("#job-holder td").nth(2)).to_have_text(re.compile(r"\d m?s"))
    for run, process in (("2", starved), ("1", holder)):
        work.yurt("cancel", run)
        work.finish(process)
    page.goto(f"{url}/ui/runs/2")
    expect(page.locator("#job-starved p")).to_have_text(f"the run was cancelled; until then: {why}")
    expect(page.locator("#job-starved rect")).to_have_class("room")
    expect(page.locator("#critical-path")).to_contain_text("waiting for room")


def test_a_retry_does_not_take_away_the_log_that_is_being_read(work, page):
    script = (
        rf"printf '\033[43mtry %s\033[0m\n' $YURT_ATTEMPT; {await_file('go$YURT_ATTEMPT')}; exit 1"
    )
    work.jobs(
        allowed={"matrix": {"n": list(range(6))}, "run": "exit 1", "allow_failure": True},
        a={"run": script, "retry": [{"when": "exit", "attempts": 2}]},
    )
    running, url = work.start("run"), work.serve().url
    until(lambda: request("GET", f"{url}/api/runs/1/log?job=a").status == 200)
    page.goto(f"{url}/ui/runs/1/log?job=a")
    expect(line := page.get_by_text("try 1")).to_have_css("color", "rgb(15, 17, 20)")
    (work / "go1").touch()
    expect(page.get_by_role("link", name="Attempt 2")).to_be_visible()
    expect(line).to_be_visible()
    page.get_by_role("link", name="Go to the latest attempt").click()
    expect(page.locator("#log")).to_have_text("try 2")
    (work / "go2").touch()
    work.finish(running)
    page.goto(f"{url}/ui/runs/1")
    expect(page.locator(".failure h3").first).to_have_text("a")  # Before the allowed ones.


def test_a_pool_shows_its_restarts_and_why_a_member_is_pending(work, page):
    work.env["YURT_CAPACITY_MEMORY"] = "200MB"
    scale = {"min": 1, "max": 2, "cooldown": "0s", "memory": {"out_above": 0.001}}
    work.pools(
        p={"run": "sleep 3000", "memory": "120MB", "cpu": 0.1, "scale": scale},
        crasher={"run": "exit 7", "memory": "20MB", "cpu": 0.1},
    )
    url, why = work.serve(QUICKLY).url, "waits for 120 MiB of memory"
    page.goto(f"{url}/ui/pools/crasher")
    expect(page.locator("#event-list")).to_contain_text("crasher-0: exited with status 7")
    expect(page.locator("#member-0")).to_contain_text("next try at")
    work.pool("down", "crasher")
    expect(page.locator("#event-list")).to_contain_text("the pool was taken down")
    page.goto(f"{url}/ui/pools/p")
    expect(page.locator("#decision")).to_contain_text(f"some members are pending: {why}")
    assert work.members("p")[1]["reason"].startswith(why)


def test_why_a_pool_scaled_or_not_is_kept_over_a_restart(work, page):
    def define(least, **more):
        scale = {"min": least, "max": 3, "cooldown": "0s", "memory": {"out_above": 99}}
        work.pools(p={"run": "sleep 3000", "memory": "64MB", "scale": scale | more})

    def events():
        found = request("GET", f"{server.url}/api/scaling/events?group=p").json
        return "\n".join(f"{each['kind']}: {each['text']}" for each in found)

    def stop():
        # With a single point, its gaps on both sides would be one.
        until(
            lambda: request("GET", f"{server.url}/api/scaling/history?group=p").json["points"][-1][
                "follows"
            ]
        )
        server.terminate()
        work.finish(server)

    define(1)
    server = work.serve(QUICKLY)
    work.await_members("p", state=["ready"])
    define(1, max=2, memory={"out_above": 0.001})
    until(lambda: re.search("held: stays at 2: .*the maximum is 2", events()))
    define(1, mix=2)
    page.goto(f"{server.url}/ui/pools/p")
    expect(page.locator("#refusal")).to_contain_text("unknown key 'mix'")
    stop()
    define(3)
    server = work.serve(QUICKLY, "--dry-run")
    until(lambda: "dry_run: stays at 2: this is a dry run; otherwise 3" in events())
    stop()
    work.pool("scale", "p", 1)  # No server sees it happen.
    work.pool("restart", "p")
    server = work.serve(QUICKLY)
    until(lambda: "its size was set by hand" in events())

    page.goto(f"{server.url}/ui/scaling?group=p")
    for kind, text in {
        "scaled": "1 → 2: memory",
        "held": "the maximum is 2",
        "refused edit": "unknown key 'mix'",
        "dry run": "otherwise 3",
        "by hand": "2 → 1",
    }.items():
        expect(page.locator("#event-list tr", has_text=text).locator(".state").last).to_have_text(
            kind
        )
    expect(page.locator("#member-list")).to_contain_text("a restart was asked for")
    members = page.get_by_role("figure", name="Members")
    assert members.locator("path").get_attribute("d").count("M") == 3  # One for each server.
    expect(members.locator("rect.gap")).to_have_count(2)
    look(page, "history")

    # Once it is down, its last reading is not drawn on to the present.
    work.pool("down", "p")
    expect(page.locator("#decision")).to_contain_text("It is down")
    expect(members.locator("rect.gap")).to_have_count(3)

    other = PoolWorkspace(work.root, name="other")
    try:
        other.write(json.dumps({"project": "other", "pools": {"p": {"run": "sleep 3000"}}}))
        page.goto(f"{other.serve().url}/ui/pools/p")
        expect(page.locator("main")).to_contain_text("None in the last seven days")
        expect(page.locator("figure")).to_have_count(0)
    finally:
        other.close()
