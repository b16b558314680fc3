// What the address says the reader is looking at: `#plan/ID`, or `#list?` with the choices that differ from these.

const DEFAULTS = { search: "", sort: "last_used", order: "desc", page: "1", state: "", jobs: "recent" };
const ALLOWED = {
  search: /^.{0,256}$/,
  sort: /^(last_used|uses|label|target|microseconds|bytes)$/,
  order: /^(asc|desc)$/,
  page: /^[1-9][0-9]{0,5}$/,
  state: /^failed$/,
  jobs: /^all$/,
};

/** The start of the id of the plan that is to be explained, if one is. */
export const chosenPlan = () => location.hash.match(/^#plan\/([\w-]+)$/)?.[1].toLowerCase();

export function chosenList() {
  const given = [...new URLSearchParams(location.hash.match(/^#list\?(.*)/)?.[1])];
  const isAllowed = ([name, value]) => Object.hasOwn(ALLOWED, name) && ALLOWED[name].test(value);
  return { ...DEFAULTS, ...Object.fromEntries(given.filter(isAllowed)) };
}

/** It is never a bare `#`, which a browser takes for the top of the page. */
export function listAddress(choices) {
  const changed = Object.entries(choices).filter(([name, value]) => String(value) !== DEFAULTS[name]);
  return `#list?${new URLSearchParams(changed)}`;
}
