// The dashboard's main view: the figures, the recent jobs, the plans and the workers.

import { askJson } from "./api.js";
import { element, fill, find } from "./dom.js";
import { counted, duration, percentage, whole } from "./format.js";
import { JOB_COLUMNS, PLAN_COLUMNS, WORKER_COLUMNS, table } from "./tables.js";

const PLANS_A_PAGE = 25;
const JOB_LIMITS = { recent: 5, all: 1000 };

/** Gives a function that shows what it has fetched. */
export async function loadOverview(choices) {
  const { search, sort, order, page, state } = choices;
  const offset = (page - 1) * PLANS_A_PAGE;
  const [stats, jobs, failed, plans] = await Promise.all([
    askJson("v1/stats"),
    askJson("v1/jobs", { limit: JOB_LIMITS[choices.jobs], ...(state && { state }) }),
    askJson("v1/jobs", { limit: 0, state: "failed" }),
    askJson("v1/plans", { search, sort, order, limit: PLANS_A_PAGE, offset }),
  ]);
  return () => {
    showFigures(stats);
    showJobs(jobs, failed.total, choices);
    showPlans(plans, offset, choices);
    fill("#workers > div", table(WORKER_COLUMNS, stats.workers, "No worker has joined, so no plan is measured."));
  };
}

function figure(label, value, note) {
  return element(
    "div",
    { class: "card" },
    element("dt", {}, label),
    element("dd", { class: "figure" }, value),
    element("dd", { class: "note" }, note),
  );
}

function showFigures(stats) {
  const running = stats.queue.filter((job) => job.state === "running").length;
  const misses = counted(stats.misses, "miss", "misses");
  find("#about").textContent = `version ${stats.version}, up for ${duration(Math.round(stats.uptime))}`;
  fill(
    "#figures",
    figure("Hit rate", percentage(stats.hits, stats.lookups), `${counted(stats.hits, "hit")}, ${misses}`),
    figure("Look-ups", whole(stats.lookups), `${whole(stats.read_only_misses)} missed by read-only tokens`),
    figure("Compile time saved", duration(stats.saved_seconds), "what hits would have waited"),
    figure("Searches", whole(stats.compiles), counted(stats.failures, "failure")),
    figure("Open jobs", whole(stats.queue.length), `${whole(running)} running, ${counted(stats.workers.length, "worker")}`),
  );
}

/** A button holds the choices that a click on it makes. One that is `disabled` would lose the focus. */
function offer(selector, text, choices, attributes = {}) {
  const button = Object.assign(find(selector), { textContent: text }, attributes);
  Object.assign(button.dataset, choices);
}

function showJobs({ jobs, total }, failures, { state, jobs: extent }) {
  const showsAll = extent === "all";
  fill("#jobs > div", table(JOB_COLUMNS, jobs, state ? "No recent job has failed." : "No job has been sent lately."));
  offer("#failed", `${whole(failures)} failed`, { state: state ? "" : "failed" }, {
    ariaPressed: Boolean(state),
    className: failures ? "bad" : "",
  });
  offer("#more-jobs", showsAll ? "Show fewer" : `Show all ${whole(total)}`, { jobs: showsAll ? "recent" : "all" }, {
    hidden: total <= JOB_LIMITS.recent,
  });
}

function showPlans({ plans, total }, offset, choices) {
  const [page, pages] = [Number(choices.page), Math.max(1, Math.ceil(total / PLANS_A_PAGE))];
  const advice = `No plans yet. Compile a graph with ZYXC_SERVER=${new URL(".", location).href}`;
  const whenEmpty = total ? "No more plans." : choices.search ? "No plan has all of these words." : advice;
  fill("#plans > div", table(PLAN_COLUMNS, plans, whenEmpty, choices));
  const range = plans.length < total && plans.length ? `${whole(offset + 1)} to ${whole(offset + plans.length)} of ` : "";
  fill("#range", new Text(range + counted(total, "plan")));
  offer("#previous", "Previous", { page: Math.min(page - 1, pages) }, { ariaDisabled: page === 1 });
  offer("#next", "Next", { page: page + 1 }, { ariaDisabled: page >= pages });
  find("#pages").hidden = page === 1 && pages === 1;
}
