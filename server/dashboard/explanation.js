// The view of one plan: what it is, and below that the page of `zyxc explain`.

import { ask, askJson } from "./api.js";
import { element, fill, find } from "./dom.js";
import { short } from "./format.js";
import { outline } from "./tables.js";

/** Gives a function that shows what it has fetched. */
export async function loadExplanation(prefix) {
  const response = await ask(`v1/plans/${prefix}/explain`);
  const id = response.headers.get("Content-Location").split("/").at(-2);
  const [page, { plans }] = await Promise.all([response.blob(), askJson("v1/plans", { search: id })]);
  const plan = plans.find((each) => each.id === id);
  return () => {
    const name = plan?.label ?? `Plan ${short(id)}`;
    document.title = `${name} · zyxc`;
    fill("#about-plan", element("h2", {}, element("bdi", {}, name)), ...(plan ? [outline(plan)] : []));
    // A link could not carry the token in a header. So the page is fetched, and framed where no script may run.
    const frame = { title: "Why the plan is what it is", sandbox: "allow-same-origin", src: URL.createObjectURL(page) };
    find("#frame").replaceChildren(element("iframe", frame));
  };
}

export function dropExplanation() {
  const frame = find("iframe");
  if (frame) URL.revokeObjectURL(frame.src);
  frame?.remove();
  document.title = "zyxc";
}
