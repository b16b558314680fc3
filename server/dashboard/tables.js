// The tables of jobs, plans and workers, and the facts of one plan.

import { element } from "./dom.js";
import { ago, callTime, counted, duration, fileSize, short, whole } from "./format.js";

const LISTED_TYPES = 3;
const LISTED_OPS = 5;
const TONES = new Map([
  ["measured", "good"], ["done", "good"], ["running", "busy"], ["compiling", "busy"], ["improving", "busy"],
  ["pinned", "busy"], ["estimated", "wary"], ["strict", "wary"], ["cancelled", "wary"], ["failed", "bad"],
]);

const badge = (text) => element("span", { class: `badge ${TONES.get(text) ?? ""}` }, text);
const code = (text) => element("code", {}, text);
const note = (...parts) => element("div", { class: "note" }, ...parts);
const timeAgo = (time) => element("span", { title: new Date(1000 * Math.round(time)).toLocaleString() }, ago(time));
const separated = (parts, separator) => parts.flatMap((part, position) => (position ? [separator, part] : [part]));

/** Such as `matmul ×48, sum ×19`, from a count for each name. */
function tally(counts, most) {
  const entry = ([name, count]) => element("span", { class: "term" }, code(name), count > 1 && ` ×${whole(count)}`);
  return separated(Object.entries(counts).slice(0, most).map(entry), ", ");
}

function arrays({ count, bytes, types }, most) {
  const rest = Object.values(types).slice(0, most).reduce((left, alike) => left - alike, count);
  return count ? [...tally(types, most), rest > 0 && ` and ${whole(rest)} more, ${fileSize(bytes)} in all`] : ["none"];
}

/** Each fact is a name and the parts of its value. */
function facts(...entries) {
  const pair = ([name, parts]) => [element("dt", {}, name), element("dd", {}, ...parts)];
  return element("dl", { class: "facts" }, ...entries.filter(Boolean).flatMap(pair));
}

export function outline(plan, mostTypes, mostOps) {
  if (!plan.outputs.count) return note("not known");
  return facts(
    ["in", arrays(plan.inputs, mostTypes)],
    plan.frozen.count > 0 && ["frozen", [`${counted(plan.frozen.count, "array")}, ${fileSize(plan.frozen.bytes)}`]],
    ["out", arrays(plan.outputs, mostTypes)],
    Object.keys(plan.ops).length > 0 && ["ops", tally(plan.ops, mostOps)],
  );
}

const labelOf = ({ label }) => label && element("bdi", { class: "label" }, label);
const planLink = (id, linkId) => element("a", { id: linkId, href: `#plan/${id}`, title: "Explain it" }, code(short(id)));
const targetOf = ({ target, numerics }) => [target, numerics !== "default" && note(badge(numerics))];

function marks(plan) {
  const texts = [plan.pinned && "pinned", plan.version > 1 && `version ${plan.version}`, !plan.current && "other build"];
  return texts.some(Boolean) && note(...separated(texts.filter(Boolean).map(badge), " "));
}

/** Only a job that is done has a plan to link to. */
const jobSubject = (job) =>
  job.state === "done" ? planLink(job.plan, `made-${job.id}`) : note("graph ", code(short(job.hash)));

const jobDetails = (job) => (job.failure ? element("div", { class: "cause" }, job.failure.detail) : job.progress);

/** A column has a heading, a class, the parts of a row's cell, and perhaps the key and first order to sort by. */
export const JOB_COLUMNS = [
  { heading: "State", kind: "state", cell: (job) => [badge(job.state)] },
  { heading: "Plan", kind: "name", cell: (job) => [labelOf(job), jobSubject(job), note("job ", code(short(job.id)))] },
  { heading: "Details", kind: "wide", cell: (job) => [jobDetails(job)] },
  { heading: "Target", kind: "target", cell: targetOf },
  { heading: "Budget", kind: "number", cell: (job) => [duration(job.budget)] },
  { heading: "Elapsed", kind: "number", cell: (job) => [duration(job.seconds)] },
  { heading: "Sent", kind: "number", cell: (job) => [timeAgo(job.created)] },
];

export const PLAN_COLUMNS = [
  {
    heading: "Plan",
    kind: "name",
    sort: ["label", "asc"],
    cell: (plan) => [
      labelOf(plan),
      planLink(plan.id, `explain-${plan.id}`),
      note("graph ", code(short(plan.hash))),
      marks(plan),
    ],
  },
  { heading: "Computes", kind: "wide", cell: (plan) => [outline(plan, LISTED_TYPES, LISTED_OPS)] },
  { heading: "Target", kind: "target", sort: ["target", "asc"], cell: targetOf },
  {
    heading: "A call",
    kind: "number",
    sort: ["microseconds", "desc"],
    cell: (plan) => [callTime(plan.microseconds), note(badge(plan.cost))],
  },
  { heading: "Size", kind: "number", sort: ["bytes", "desc"], cell: (plan) => [fileSize(plan.bytes)] },
  { heading: "Uses", kind: "number", sort: ["uses", "desc"], cell: (plan) => [whole(plan.uses)] },
  { heading: "Last used", kind: "number", sort: ["last_used", "desc"], cell: (plan) => [timeAgo(plan.last_used)] },
];

export const WORKER_COLUMNS = [
  { heading: "State", kind: "state", cell: (worker) => [badge(worker.state)] },
  { heading: "Name", kind: "name", cell: (worker) => [worker.name] },
  { heading: "Hardware", kind: "wide", cell: (worker) => [worker.hardware] },
  { heading: "Last seen", kind: "number", cell: (worker) => [timeAgo(worker.last_seen)] },
];

/** A heading's button holds the order that a click on it asks for. */
function heading({ heading, kind, sort }, sorted) {
  if (!sort) return element("th", { class: kind }, heading);
  const [key, firstOrder] = sort;
  const isSorted = sorted.sort === key;
  const order = isSorted ? { asc: "desc", desc: "asc" }[sorted.order] : firstOrder;
  return element(
    "th",
    { class: kind, "aria-sort": isSorted && `${sorted.order}ending` },
    element("button", { id: `sort-${key}`, type: "button", "data-sort": key, "data-order": order }, heading),
  );
}

export function table(columns, rows, whenEmpty, sorted) {
  if (!rows.length) return element("p", { class: "empty" }, whenEmpty);
  const cells = (row) =>
    columns.map(({ heading, kind, cell }) => element("td", { class: kind, "data-heading": heading }, ...cell(row)));
  return element(
    "table",
    {},
    element("thead", {}, element("tr", {}, ...columns.map((column) => heading(column, sorted)))),
    element("tbody", {}, ...rows.map((row) => element("tr", { id: `row-${row.id ?? row.name}` }, ...cells(row)))),
  );
}
