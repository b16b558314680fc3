// Remembers where the reader was in each view, for a reload or a way back. A browser cannot, since the view comes late.

import { find } from "./dom.js";

history.scrollRestoration = "manual";

const storageKey = (view) => `zyxc-position ${view}`;
const framed = () => find("iframe")?.contentWindow;

function isInSight(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

/** Rows come and go above the reader, so the place is measured from something in sight: by choice, what has the focus. */
export function savePosition(view) {
  const focused = document.activeElement;
  const landmarks = [focused, ...document.querySelectorAll("main > [id]")];
  const anchor = scrollY ? landmarks.find((node) => node.id && isInSight(node)) : null;
  const position = {
    scroll: scrollY,
    anchor: anchor?.id,
    top: anchor?.getBoundingClientRect().top,
    focus: focused.id,
    frame: framed()?.scrollY,
  };
  sessionStorage.setItem(storageKey(view), JSON.stringify(position));
}

export function restorePosition(view) {
  const { scroll = 0, anchor, top, focus, frame } = JSON.parse(sessionStorage.getItem(storageKey(view))) ?? {};
  const landmark = document.getElementById(anchor);
  scrollTo(0, landmark ? scrollY + landmark.getBoundingClientRect().top - top : scroll);
  document.getElementById(focus)?.focus({ preventScroll: true });
  if (frame) find("iframe")?.addEventListener("load", () => framed().scrollTo(0, frame), { once: true });
}
