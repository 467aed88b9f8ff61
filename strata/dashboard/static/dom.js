// Building blocks. Text only ever enters the page as text nodes.

export const $ = (selector) => document.querySelector(selector);

/** `tag` may carry classes, as in "p.note". Attributes that are null are left out. */
export function el(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key === "style") for (const pair of Object.entries(value)) node.style.setProperty(...pair);
    else if (value !== null) node.setAttribute(key, value);
  }
  node.append(...children);
  return node;
}

/** Leaves alone what has not changed, so that a selection or a hint in it survives. */
export function fill(node, ...children) {
  if (node.childNodes.length !== children.length) return node.replaceChildren(...children);
  children.forEach((child, index) => {
    const fresh = typeof child === "string" ? new Text(child) : child;
    if (!node.childNodes[index].isEqualNode(fresh)) node.childNodes[index].replaceWith(fresh);
  });
}

export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

export const number = (value, decimals = 0) =>
  value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });

export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const percent = (share, decimals = 0) =>
  Number.isFinite(share) ? `${number(share * 100, decimals)}%` : "–";

export const rate = (value) => (Number.isFinite(value) ? number(value, value < 100 ? 1 : 0) : "–");

export function bytes(count) {
  const mib = count / 2 ** 20;
  return mib < 1024 ? `${number(mib, mib < 10 ? 1 : 0)} MiB` : `${number(mib / 1024, 1)} GiB`;
}

export function duration(seconds) {
  if (seconds >= 120) return `${number(seconds / 60)} min`;
  const [value, unit] = seconds < 1 ? [seconds * 1e3, "ms"] : [seconds, "s"];
  return `${Number(value.toPrecision(3))} ${unit}`;
}

export const figure = (label, value, colour = null) =>
  el("div", {}, el("dt", { "data-colour": colour }, label), el("dd", {}, value));

/** A labelled bar. Each part is a colour's name and its share of the width. */
export function meter(label, value, parts, ...more) {
  const fills = parts.map(([colour, share]) =>
    el("i", { style: { "--colour": `var(--${colour})`, width: `${share * 100}%` } }),
  );
  const caption = el("p.note", {}, label, el("b", {}, value));
  return el("div.meter", {}, caption, el("div.bar", {}, ...fills), ...more);
}
