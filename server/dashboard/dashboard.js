// Shows the view that the address names, keeps it fresh, and turns what the reader does into a new address.

import { chosenList, chosenPlan, listAddress } from "./address.js";
import { token } from "./api.js";
import { element, fill, find } from "./dom.js";
import { dropExplanation, loadExplanation } from "./explanation.js";
import { loadOverview } from "./overview.js";
import { restorePosition, savePosition } from "./position.js";

const REFRESH_MILLISECONDS = 2000;
const TYPING_MILLISECONDS = 200;
const LIST_KEY = "zyxc-list";

let shown = null; // "overview", a plan's prefix, or null while neither is on the page.
let latest = 0; // Answers may come out of order, and only the latest refresh may show its own.
let timer;

function showView(id) {
  for (const view of document.querySelectorAll(".view")) view.hidden = view.id !== id;
  find("#sign-out").hidden = !token.get();
}

function showAlert(text, ...more) {
  fill("#alert", new Text(text), ...more);
  find("#alert").hidden = !text;
  find("#overview").classList.toggle("stale", Boolean(text));
}

function leaveView() {
  if (shown) savePosition(shown);
  shown = null;
  dropExplanation();
}

function askForToken(reason) {
  token.forget();
  leaveView();
  showAlert(reason);
  showView("sign-in");
  find("#token").focus();
}

/** The last figures stay under a fault of the overview. A plan that cannot be shown leaves only the way back. */
function showFault(error, plan) {
  if (plan || shown !== "overview") {
    leaveView();
    showView(null);
  }
  const isAmbiguous = error.status === 409;
  const href = isAmbiguous ? listAddress({ search: plan }) : find("#back").hash;
  showAlert(error.message, ...(plan ? [element("a", { href }, isAmbiguous ? "List them" : "All plans")] : []));
}

async function refresh() {
  const turn = ++latest;
  const [plan, choices] = [chosenPlan(), chosenList()];
  const view = plan ?? "overview";
  clearTimeout(timer);
  if (!plan) sessionStorage.setItem(LIST_KEY, listAddress(choices));
  find("#back").hash = find("h1 a").hash = sessionStorage.getItem(LIST_KEY) ?? listAddress({});
  if (plan && plan === shown) return;
  try {
    const show = await (plan ? loadExplanation(plan) : loadOverview(choices));
    if (turn !== latest) return;
    const isNew = view !== shown;
    if (isNew) leaveView();
    show();
    showAlert("");
    showView(plan ? "explanation" : "overview");
    if (isNew) restorePosition((shown = view));
    if (!plan) refreshLater();
  } catch (error) {
    if (turn !== latest) return;
    if (error.status === 401) return askForToken(error.message);
    showFault(error, plan);
    refreshLater();
  }
}

function refreshLater(milliseconds = REFRESH_MILLISECONDS) {
  clearTimeout(timer);
  timer = setTimeout(() => (document.hidden ? refreshLater() : refresh()), milliseconds);
}

/** It adds nothing to the history, so that one step back from a plan leads to the list as it was left. */
function choose(changes) {
  const startsOver = "search" in changes || "sort" in changes;
  history.replaceState(null, "", listAddress({ ...chosenList(), ...(startsOver && { page: 1 }), ...changes }));
}

function followAddress() {
  if (!chosenPlan()) find("#search").value = chosenList().search;
  refresh();
}

find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = find("#token").value.trim();
  event.target.reset();
  if (!/^[!-~]+$/.test(text)) return askForToken("A token has only ASCII characters, and no spaces.");
  token.set(text);
  refresh();
});
find("#sign-out").addEventListener("click", () => {
  token.forget();
  location.reload();
});
find("#overview").addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (!button || button.ariaDisabled === "true") return;
  choose({ ...button.dataset });
  refresh();
});
find("#search").addEventListener("input", (event) => {
  choose({ search: event.target.value });
  refreshLater(TYPING_MILLISECONDS);
});
addEventListener("pagehide", () => shown && savePosition(shown));
addEventListener("hashchange", followAddress);
followAddress();
