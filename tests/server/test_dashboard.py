"""The dashboard and /docs, in headless Chromium, from a real server that asks for a token."""

import re
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import pytest
from browser_harness import assert_fits_and_follows_the_theme, headless_chromium
from playwright.sync_api import expect
from server_routes import ROUTES
from service_harness import PATIENCE_SECONDS, Shell, small_graph
from stored_plans import key_of, publish

from zyxc.server.store.sqlite_engine import SqliteEngine
from zyxc.server.store.team import TeamStore

WRITER, READER = "the-token-that-writes", "the-token-that-reads"
MARKUP = "\"'></td></title><img src=x onerror=alert(1)>&amp;"
STATS, PLANS, JOBS = "**/v1/stats", re.compile(r"/v1/plans\?"), re.compile(r"/v1/jobs\?")
LONG = "W" * 100


@dataclass
class Server:
    url: str
    http: httpx.Client
    reports: list[dict]
    """Of a plan for its own CPU, which was then asked for twice more, and of one for a GPU named in markup."""
    home: Path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("dashboard"))
    tokens = shell.write(f"{WRITER}\n{READER} read\n", "tokens")
    process = shell.start("serve", "--port", 0, "--token-file", tokens, ZYXC_LOG="warning")
    try:
        url = re.search(r"http://[\d.:]+", process.stderr.readline())[0]
        headers = {"Authorization": f"Bearer {WRITER}"}
        with httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_SECONDS, trust_env=False) as http:
            gpu = {"device": "cuda", "architecture": "sm_90", "gpu_model": MARKUP}
            requests = ("cpu", LONG), (gpu, MARKUP), ("cpu", LONG), ("cpu", LONG)
            reports = [compile_for(http, *request).raise_for_status().json() for request in requests]
            assert compile_for(http, "cuda:sm_999", "doomed").status_code == 422
            for _ in range(5):
                assert compile_for(http, "cuda:sm_80", "unseen", READER).status_code == 403
            yield Server(url, http, reports[:2], shell.home)
    finally:
        process.terminate()
        shell.finish(process)


def compile_for(http, target, label, token=WRITER):
    body = {"graph": small_graph(), "targets": [target], "options": {"budget": 0}}
    query, headers = {"wait": 60, "label": label}, {"Authorization": f"Bearer {token}"}
    return http.post("/v1/compile", params=query, json=body, headers=headers)


@pytest.fixture
def many_plans(server):
    """Sixty more, labelled `many 00` and so on, in a store that the test may change."""
    keys = [replace(key_of(), graph=f"{number:02}" * 32) for number in range(60)]
    with closing(TeamStore(SqliteEngine(server.home))) as store:
        for key in keys:
            store.labels.assign(key.id, f"many {key.graph[:2]}")
            publish(store, key)
        yield store, keys
        store.engine.execute(
            "DELETE FROM plans WHERE id IN (SELECT plan FROM labels WHERE label LIKE 'many %')"
        )


@pytest.fixture(scope="module")
def browser():
    with headless_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    """Fails its test if it asks another server, puts a token in a URL, breaks its policy, or throws."""
    page, urls, faults = browser.new_page(base_url=server.url), [], []
    page.context.route(lambda url: not url.startswith(f"{server.url}/"), lambda route: route.abort())
    page.on("request", lambda request: urls.append(request.url))
    page.on("framenavigated", lambda frame: urls.append(frame.url))
    page.on("console", lambda message: faults.extend(re.findall(".*Content.Security.Policy.*", message.text)))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    yield page
    page.close()
    assert faults == []
    assert [url for url in urls if not url.startswith((f"{server.url}/", f"blob:{server.url}/"))] == []
    assert [url for url in urls if READER in url] == []


def sign_in(page, token=READER):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def open_dashboard(page, path="/"):
    page.goto(path)
    sign_in(page)


def answer(page, route, body, status=200):
    page.route(route, lambda call: call.fulfill(json=body, status=status))


def test_the_dashboard_asks_for_a_token_until_it_gets_one_and_forgets_it_when_told(page):
    page.goto("/")
    for token, complaint in (("wrong", "does not accept"), ("żółw", "only ASCII")):
        sign_in(page, token)
        expect(page.get_by_role("alert")).to_contain_text(complaint)
        expect(page.locator("#overview")).to_be_hidden()
    sign_in(page)
    expect(page.locator("#overview")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()
    page.reload()
    expect(page.locator("#overview")).to_be_visible()
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    page.get_by_role("button", name="Forget token").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.locator("td").count() == 0


def test_it_shows_the_servers_figures_workers_and_plans(page, server):
    open_dashboard(page)
    figures = ["Hit rate20%2 hits, 8 misses", "Look-ups105 missed by read-only tokens"]
    expect(page.locator("#figures .card")).to_contain_text(figures)
    stats = server.http.get("/v1/stats").json()
    waited = server.http.get("/v1/jobs").json()["jobs"][-1]["seconds"]
    assert 0 < stats["saved_seconds"] <= 2 * waited
    expect(page.locator(".figure").nth(2)).to_have_text(f"{round(stats['saved_seconds'], 1):g} s")
    [worker] = stats["workers"]
    expect(page.locator("#workers tbody")).to_contain_text(worker["name"] + worker["hardware"])
    expect(page.locator("#plans tbody tr")).to_have_count(2)
    computes = "infloat32[3, 5] ×2outfloat32[3, 5]opsmultiply, subtract"  # noqa: RUF001
    for report, label in zip(server.reports, (LONG, MARKUP), strict=True):
        cells = page.locator(f"#row-{report['plan']} td")
        name = f"{label}{report['plan'][:12]}graph {report['hash'][:12]}"
        expect(cells).to_contain_text([name, computes, report["target"]])
    assert not re.search("undefined|NaN|null|object|false|unseen", page.inner_text("body"))
    assert_fits_and_follows_the_theme(page, page.locator(".label").first)


def test_a_failed_job_stays_with_its_cause_beside_those_that_are_done(page, server):
    open_dashboard(page)
    expect(page.locator("#jobs .state .badge")).to_have_text(["failed", "done", "done"])
    expect(page.locator("#jobs a")).to_have_text([report["plan"][:12] for report in server.reports[::-1]])
    page.get_by_role("button", name="1 failed").click()
    row = page.locator("#jobs tbody tr")
    expect(row).to_have_count(1)
    expect(row.locator("td")).to_contain_text(["failed", "doomed", "no architecture sm_999"])
    expect(row.locator("[data-heading=Elapsed]")).to_have_text(re.compile(r"^[\d.]+ s$"))
    id = row.locator("code").last.inner_text()
    assert "sm_999" in server.http.get(f"/v1/jobs/{id}").json()["detail"]


def test_each_plan_links_to_its_explanation_which_shows_a_clients_text_as_text(page, server):
    report = server.reports[1]
    open_dashboard(page)
    page.locator("#plans").get_by_role("link", name=report["plan"][:12]).click()
    expect(page.locator("#about-plan h2")).to_have_text(MARKUP)
    frame = page.frame_locator("iframe")
    expect(frame.locator("body > dl")).to_contain_text(MARKUP)
    expect(frame.locator("img, script")).to_have_count(0)
    expect(frame.locator("h1")).to_have_css("font-size", "20px")
    frame.locator(".launch").first.click()
    expect(frame.locator("article:target")).to_contain_text(report["kernels"][0]["name"])
    page.get_by_role("link", name="All plans").click()
    expect(page.locator("#plans")).to_be_visible()


def test_markup_in_any_text_of_a_job_a_worker_or_a_plan_stays_text(page, server):
    def marked(record):
        return {key: MARKUP if isinstance(value, str) else value for key, value in record.items()}

    stats, [plan, _] = server.http.get("/v1/stats").json(), server.http.get("/v1/plans").json()["plans"]
    job = server.http.get("/v1/jobs").json()["jobs"][0]
    answer(page, STATS, marked(stats) | {"workers": [marked(stats["workers"][0])]})
    answer(page, JOBS, {"jobs": [marked(job) | {"failure": marked(job["failure"])}], "total": 1})
    answer(page, PLANS, {"plans": [marked(plan) | {"ops": {MARKUP: 1}}], "total": 1})
    page.goto("/")
    for section, texts in {"#jobs": 4, "#workers": 3, "#plans": 4}.items():
        expect(page.locator(f"{section} td").filter(has_text=MARKUP)).to_have_count(texts)
    assert page.locator("img").count() == page.locator("h1 img").count() == 1


def test_a_new_server_says_what_it_lacks(page, server):
    stats = server.http.get("/v1/stats").json()
    answer(page, STATS, stats | {"hits": 0, "lookups": 0, "saved_seconds": 5400, "workers": []})
    answer(page, JOBS, {"jobs": [], "total": 0})
    answer(page, PLANS, {"plans": [], "total": 0})
    page.goto("/")
    expect(page.locator(".empty")).to_contain_text(["No job", f"ZYXC_SERVER={server.url}", "No worker"])
    expect(page.locator(".figure")).to_contain_text(["-", "1.5 h"])


def test_a_searched_and_sorted_page_keeps_its_scroll_and_focus_through_refreshes_and_going_back(
    page, many_plans
):
    store, keys = many_plans
    labels, link = page.locator("#plans .label"), page.locator(f"#explain-{keys[40].id}")

    def top():
        return round(link.bounding_box()["y"])

    def assert_in_place():
        expect(link).to_be_focused()
        expect(page.locator("#range")).to_have_text("26 to 50 of 60 plans")
        expect(page.get_by_role("searchbox")).to_have_value("MANY subtract")
        assert top() == place

    open_dashboard(page)
    page.get_by_role("searchbox").fill("MANY subtract")
    page.get_by_role("button", name="Plan", exact=True).click()
    expect(labels).to_have_text([f"many {number:02}" for number in range(25)])
    page.get_by_role("button", name="Next").click()
    link.focus()
    place = top()
    assert page.evaluate("scrollY") > 800

    store.count_hit(keys[40])
    store.usage.flush()
    page.evaluate("dispatchEvent(new Event('hashchange'))")  # It spares the wait for the next refresh.
    expect(page.locator(f"#row-{keys[40].id} [data-heading=Uses]")).to_have_text("1")
    assert_in_place()
    page.reload()
    assert_in_place()
    for go_back in (page.go_back, page.get_by_role("link", name="All plans").click):
        page.keyboard.press("Enter")
        expect(page.locator("#about-plan h2")).to_have_text("many 40")
        go_back()
        assert_in_place()

    store.labels.assign(keys[40].id, "many 44 moved")
    page.evaluate("dispatchEvent(new Event('hashchange'))")
    expect(labels.nth(19)).to_have_text("many 44 moved")
    expect(link).to_be_focused()
    page.get_by_role("button", name="Next").click()
    expect(labels).to_have_count(10)
    expect(page.get_by_role("button", name="Next")).to_be_disabled()


def test_a_fault_is_shown_over_the_last_figures_until_the_server_is_back(page):
    page.clock.install()
    open_dashboard(page)
    expect(page.locator("#overview")).to_be_visible()
    faults = {
        "does not answer": lambda call: call.abort(),
        f"503: {MARKUP}": lambda call: call.fulfill(status=503, json={"detail": MARKUP}),
    }
    for text, fault in faults.items():
        page.route(STATS, fault)
        page.clock.fast_forward(2000)
        expect(page.get_by_role("alert")).to_contain_text(text)
        expect(page.locator("#plans a").first).to_be_visible()
    page.unroute(STATS)
    page.clock.fast_forward(2000)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_link_to_a_plan_that_is_gone_says_so(page):
    open_dashboard(page, f"/#plan/{'0' * 64}")
    expect(page.get_by_role("alert")).to_contain_text("no plan")
    expect(page.get_by_label("Token")).to_be_hidden()


def test_a_link_takes_any_prefix_of_one_plan_and_leads_from_an_ambiguous_one_to_its_plans(page, server):
    report = server.reports[0]
    open_dashboard(page, f"/#plan/{report['plan'][:12]}")
    expect(page.frame_locator("iframe").locator("h1")).to_contain_text(report["plan"][:12])
    assert_fits_and_follows_the_theme(page, page.locator("#about-plan h2"))
    page.goto(f"/#plan/{report['hash'][:12]}")
    expect(page.get_by_role("alert")).to_contain_text("2 plans")
    page.get_by_role("link", name="List them").click()
    expect(page.get_by_role("searchbox")).to_have_value(report["hash"][:12])
    expect(page.locator("#plans tbody tr")).to_have_count(2)


def test_the_docs_list_each_routes_statuses_call_one_with_a_token_and_link_back(page):
    page.goto("/docs")
    page.get_by_role("button", name="Authorize", exact=True).click()
    page.locator(".auth-container input").fill(READER)
    page.keyboard.press("Enter")
    page.locator(".auth-container .btn-done").click()
    page.locator("[data-path='/v1/stats']").click()
    statuses = ["200", "400", "401", "403", "500", "503"]
    expect(page.locator(".response > .response-col_status")).to_have_text(statuses)
    assert_fits_and_follows_the_theme(page, page.locator(".opblock-summary-path").first)
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("saved_seconds")
    page.get_by_role("link", name="Dashboard").click()
    expect(page.get_by_label("Token")).to_be_visible()


def test_only_pages_without_data_need_no_token_and_each_has_a_strict_policy(server):
    explain = f"/v1/plans/{server.reports[0]['plan']}/explain"
    nobody = {"Authorization": ""}
    assert server.http.get(explain, headers=nobody).status_code == 401
    pages = [
        server.http.get(path, headers=nobody)
        for _, path in ROUTES
        if re.fullmatch("/|/docs|/assets/.*", path)
    ]
    assert len(pages) > 2
    for response in (*pages, server.http.get(explain)):
        policy = response.raise_for_status().headers["content-security-policy"]
        assert policy.startswith("default-src 'none';") and not re.search(r"unsafe|\*|http", policy)
