"""The dashboard and /docs, in headless Chromium, from a real server that asks for a token."""

import re
from dataclasses import dataclass

import httpx
import pytest
from browser_harness import headless_chromium
from playwright.sync_api import expect
from server_routes import ROUTES
from service_harness import PATIENCE_SECONDS, Shell, small_graph

WRITER, READER = "the-token-that-writes", "the-token-that-reads"
MARKUP = "\"'></td></title><img src=x onerror=alert(1)>&amp;"
STATS, PLANS = "**/v1/stats", re.compile(r"/v1/plans\?")

expect.set_options(timeout=30_000)


@dataclass
class Server:
    url: str
    http: httpx.Client
    reports: list[dict]
    """Of a plan for its own CPU, which was then asked for twice more, and of one for a GPU named in markup."""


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
            reports = [compile_for(http, target) for target in ("cpu", gpu, "cpu", "cpu")]
            yield Server(url, http, reports[:2])
    finally:
        process.terminate()
        shell.finish(process)


def compile_for(http, target):
    body = {"graph": small_graph(), "targets": [target], "options": {"budget": 0}}
    return http.post("/v1/compile?wait=60", json=body).raise_for_status().json()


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
    expect(page.locator("#figures .card").first).to_have_text("Hit rate50%2 hits, 2 misses")
    expect(page.locator("#queue")).to_contain_text("No job")
    [worker] = server.http.get("/v1/stats").json()["workers"]
    expect(page.locator("#workers tbody")).to_contain_text(worker["name"] + worker["hardware"])
    expect(page.locator("#plans tbody tr")).to_have_count(2)
    for report in server.reports:
        row = page.get_by_role("row").filter(has_text=report["plan"][:12])
        expect(row).to_contain_text(report["hash"][:12] + report["target"])
    assert not re.search("undefined|NaN|null|object", page.inner_text("body"))
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_each_plan_links_to_its_explanation_which_shows_a_clients_text_as_text(page, server):
    report = server.reports[1]
    open_dashboard(page)
    page.get_by_role("link", name=report["plan"][:12]).click()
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
    job = dict.fromkeys(("id", "state", "progress", "hash"), MARKUP)
    answer(page, STATS, marked(stats) | {"queue": [job], "workers": [marked(stats["workers"][0])]})
    answer(page, PLANS, {"plans": [marked(plan)]})
    page.goto("/")
    for section, texts in {"#queue": 2, "#workers": 3, "#plans": 3}.items():
        expect(page.locator(f"{section} td").filter(has_text=MARKUP)).to_have_count(texts)
    assert page.locator("img").count() == page.locator("h1 img").count() == 1


def test_a_new_server_says_what_it_lacks(page, server):
    stats = server.http.get("/v1/stats").json()
    answer(page, STATS, stats | {"hits": 0, "misses": 0, "saved_seconds": 5400, "workers": []})
    answer(page, PLANS, {"plans": []})
    page.goto("/")
    expect(page.locator(".empty")).to_contain_text(["No job", "No worker", f"ZYXC_SERVER={server.url}"])
    expect(page.locator(".figure")).to_contain_text(["-", "1.5 h"])


def test_plans_come_a_page_at_a_time(page, server):
    plan = server.http.get("/v1/plans").json()["plans"][0]
    plans = [plan | {"id": f"plan {number}"} for number in range(51)]

    def send_some(call):
        query = httpx.URL(call.request.url).params
        call.fulfill(json={"plans": plans[int(query["offset"]) :][: int(query["limit"])]})

    page.route(PLANS, send_some)
    open_dashboard(page)
    expect(page.locator("#plans a")).to_have_count(50)
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#plans a")).to_have_text(["plan 50"])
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


def test_the_docs_list_the_routes_and_call_one_with_a_token(page):
    page.goto("/docs")
    page.get_by_role("button", name="Authorize", exact=True).click()
    page.locator(".auth-container input").fill(READER)
    page.keyboard.press("Enter")
    page.locator(".auth-container .btn-done").click()
    page.locator("[data-path='/v1/stats']").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("saved_seconds")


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
