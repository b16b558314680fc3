// Makes elements, and brings the page up to date with them. Text enters the page only as text nodes.

export const find = (selector) => document.querySelector(selector);

/** A child or an attribute that is null or false is left out. */
export function element(name, attributes, ...children) {
  const isGiven = (value) => value !== null && value !== undefined && value !== false;
  const made = document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) if (isGiven(value)) made.setAttribute(key, value);
  made.append(...children.filter(isGiven));
  return made;
}

/**
 * Gives an element these children, but keeps each of its nodes that has a counterpart among them: one with the same
 * id, or else the next of the same kind. So a refresh takes away no focus or selection.
 */
export function fill(selector, ...children) {
  const focused = document.activeElement;
  patchChildren(find(selector), children);
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // Its row has moved.
}

function patchChildren(parent, children) {
  const spare = [...parent.childNodes];
  const kept = children.map((child) => {
    const position = spare.findIndex((node) => node.nodeName === child.nodeName && node.id === child.id);
    return position < 0 ? child : patch(spare.splice(position, 1)[0], child);
  });
  for (const node of spare) node.remove();
  kept.forEach((node, position) => {
    if (parent.childNodes[position] !== node) parent.insertBefore(node, parent.childNodes[position] ?? null);
  });
}

function patch(node, model) {
  if (node.isEqualNode(model)) return node;
  if (node instanceof Text) return Object.assign(node, { data: model.data });
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) node.setAttribute(name, value);
  patchChildren(node, [...model.childNodes]);
  return node;
}
