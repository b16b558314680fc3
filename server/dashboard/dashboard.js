// Fills in the dashboard from the server's API. What the server says enters the page only as text nodes.

const REFRESH_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 20000;
const PLANS_A_PAGE = 50;
const TOKEN_KEY = "zyxc-token";
const TONES = new Map([["measured", "good"], ["running", "good"], ["compiling", "good"], ["estimated", "wary"]]);

const find = (selector) => document.querySelector(selector);

// Words

const whole = (number) => number.toLocaleString("en");
const counted = (number, one, many = `${one}s`) => `${whole(number)} ${number === 1 ? one : many}`;
const short = (id) => id.slice(0, 12);

/** `units` holds each unit's name, and how many of it make the next. */
function scaled(amount, units) {
  for (const [name, size = Infinity] of units) {
    if (amount < size) return `${Number(amount.toPrecision(3))} ${name}`;
    amount /= size;
  }
}

const callTime = (microseconds) => scaled(microseconds, [["µs", 1000], ["ms", 1000], ["s"]]);
const duration = (seconds) => scaled(Number(seconds.toFixed(1)), [["s", 60], ["min", 60], ["h", 24], ["d"]]);
const fileSize = (bytes) => scaled(bytes, [["B", 1024], ["KiB", 1024], ["MiB", 1024], ["GiB"]]);

function ago(time) {
  const minutes = Math.floor((Date.now() / 1000 - time) / 60);
  return minutes < 1 ? "just now" : `${duration(60 * minutes)} ago`;
}

// Elements

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

const badge = (text) => element("span", { className: `badge ${TONES.get(text) ?? ""}` }, text);

/** Leaves the page alone if nothing has changed, so that a refresh takes away no selection or focus. */
function fill(selector, ...children) {
  const parent = find(selector);
  const isSame = (child, position) => child.isEqualNode(parent.children[position]);
  if (children.length !== parent.children.length || !children.every(isSame)) parent.replaceChildren(...children);
}

/** A column is its heading, its class, and a function from a row to its cell. */
function table(columns, rows, whenEmpty) {
  if (!rows.length) return element("p", { className: "empty" }, whenEmpty);
  const headings = columns.map(([heading, className]) => element("th", { className }, heading));
  const cells = (row) => columns.map(([, className, cell]) => element("td", { className }, cell(row)));
  return element(
    "table",
    {},
    element("thead", {}, element("tr", {}, ...headings)),
    element("tbody", {}, ...rows.map((row) => element("tr", {}, ...cells(row)))),
  );
}

function figure(label, value, note) {
  return element(
    "div",
    { className: "card" },
    element("dt", {}, label),
    element("dd", { className: "figure" }, value),
    element("dd", { className: "note" }, note),
  );
}

// Views

const JOB_COLUMNS = [
  ["Job", "id", (job) => short(job.id)],
  ["Graph", "id", (job) => short(job.hash)],
  ["State", "", (job) => badge(job.state)],
  ["Progress", "text", (job) => job.progress],
];
const WORKER_COLUMNS = [
  ["Name", "text", (worker) => worker.name],
  ["Hardware", "text", (worker) => worker.hardware],
  ["State", "", (worker) => badge(worker.state)],
  ["Last seen", "number", (worker) => ago(worker.last_seen)],
];
const PLAN_COLUMNS = [
  ["Plan", "id", (plan) => element("a", { href: `#plan/${plan.id}`, title: "Explain it" }, short(plan.id))],
  ["Graph", "id", (plan) => short(plan.hash)],
  ["Target", "text", (plan) => plan.target],
  ["Numerics", "", (plan) => plan.numerics],
  ["Version", "", (plan) => element("span", {}, `${plan.version} `, plan.pinned ? badge("pinned") : "")],
  ["Cost", "", (plan) => badge(plan.cost)],
  ["A call", "number", (plan) => callTime(plan.microseconds)],
  ["Size", "number", (plan) => fileSize(plan.bytes)],
  ["Uses", "number", (plan) => whole(plan.uses)],
  ["Last used", "number", (plan) => ago(plan.last_used)],
];

function showView(id) {
  for (const view of document.querySelectorAll(".view")) view.hidden = view.id !== id;
  find("#sign-out").hidden = !sessionStorage.getItem(TOKEN_KEY);
}

function showAlert(text) {
  Object.assign(find("#alert"), { textContent: text, hidden: !text });
  find("#overview").classList.toggle("stale", Boolean(text));
}

function showStats(stats) {
  const requests = stats.hits + stats.misses;
  const hitRate = requests ? `${Math.floor((1000 * stats.hits) / requests) / 10}%` : "-";
  const running = stats.queue.filter((job) => job.state === "running").length;
  find("#about").textContent = `version ${stats.version}, up for ${duration(Math.round(stats.uptime))}`;
  fill(
    "#figures",
    figure("Hit rate", hitRate, `${counted(stats.hits, "hit")}, ${counted(stats.misses, "miss", "misses")}`),
    figure("Compile time saved", duration(stats.saved_seconds), "by hits on stored plans"),
    figure("Searches", whole(stats.compiles), counted(stats.failures, "failure")),
    figure("Open jobs", whole(stats.queue.length), `${whole(running)} running`),
  );
  fill("#queue > div", table(JOB_COLUMNS, stats.queue, "No job is waiting or running."));
  fill("#workers > div", table(WORKER_COLUMNS, stats.workers, "No worker has joined, so no plan is measured."));
}

/** `plans` has one more than a page holds if there is a next page. */
function showPlans(plans) {
  const shown = plans.slice(0, PLANS_A_PAGE);
  const advice = `No plans yet. Compile a graph with ZYXC_SERVER=${new URL(".", location).href}`;
  fill("#plans > div", table(PLAN_COLUMNS, shown, offset ? "No more plans." : advice));
  find("#range").textContent = shown.length ? `${whole(offset + 1)} to ${whole(offset + shown.length)}` : "";
  find("#previous").disabled = offset === 0;
  find("#next").disabled = plans.length === shown.length;
  find("#pages").hidden = find("#previous").disabled && find("#next").disabled;
}

/** A link could not carry the token in a header. So the page is fetched, and framed where no script may run. */
function showExplanation(page) {
  const frame = element("iframe", { title: "Why the plan is what it is", sandbox: "allow-same-origin" });
  frame.src = URL.createObjectURL(page);
  find("#explanation > div").replaceChildren(frame);
  showView("explanation");
}

function dropExplanation() {
  const frame = find("iframe");
  if (frame) URL.revokeObjectURL(frame.src);
  frame?.remove();
}

function askForToken(reason) {
  sessionStorage.removeItem(TOKEN_KEY);
  showAlert(reason);
  showView("sign-in");
  find("#token").focus();
}

// The server

class TokenNeeded extends Error {}

async function ask(route) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
  const response = await fetch(route, { headers, signal, cache: "no-store" }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new TokenNeeded(token ? "The server does not accept that token." : "");
  const body = await response.json().catch(() => null);
  throw new Error(`The server answered ${response.status}: ${body?.detail ?? response.statusText}`);
}

/** Fetches what the address names, and gives a function that shows it. */
async function load() {
  const plan = location.hash.match(/^#plan\/([0-9a-f]{64})$/)?.[1];
  if (plan) {
    const page = await (await ask(`v1/plans/${plan}/explain`)).blob();
    return () => showExplanation(page);
  }
  const routes = ["v1/stats", `v1/plans?limit=${PLANS_A_PAGE + 1}&offset=${offset}`];
  const [stats, { plans }] = await Promise.all(routes.map(async (route) => (await ask(route)).json()));
  return () => {
    showStats(stats);
    showPlans(plans);
    showView("overview");
    refreshLater();
  };
}

let offset = 0;
let latest = 0; // Answers may come out of order, and only the latest refresh may show its own.
let timer;

async function refresh() {
  const turn = ++latest;
  clearTimeout(timer);
  try {
    const show = await load();
    if (turn !== latest) return;
    dropExplanation();
    show();
    showAlert("");
  } catch (error) {
    if (turn !== latest) return;
    dropExplanation();
    if (error instanceof TokenNeeded) return askForToken(error.message);
    if (find("#overview").hidden) showView(null);
    showAlert(error.message);
    refreshLater();
  }
}

function refreshLater() {
  timer = setTimeout(() => (document.hidden ? refreshLater() : refresh()), REFRESH_MILLISECONDS);
}

function turnPage(pages) {
  offset = Math.max(0, offset + pages * PLANS_A_PAGE);
  refresh();
}

find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = find("#token").value.trim();
  event.target.reset();
  if (!/^[!-~]+$/.test(token)) return askForToken("A token has only ASCII characters, and no spaces.");
  sessionStorage.setItem(TOKEN_KEY, token);
  refresh();
});
find("#sign-out").addEventListener("click", () => {
  sessionStorage.removeItem(TOKEN_KEY);
  location.reload();
});
find("#previous").addEventListener("click", () => turnPage(-1));
find("#next").addEventListener("click", () => turnPage(1));
addEventListener("hashchange", refresh);
refresh();
