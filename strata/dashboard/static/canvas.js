// What the three kinds of drawing share.

import { $ } from "./dom.js";

/** Clears a canvas, and gives a pen that draws in CSS pixels and knows the theme's colours. */
export function begin(canvas, height) {
  const width = canvas.clientWidth;
  const style = getComputedStyle(canvas);
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${style.fontFamily}`;
  pen.textBaseline = "middle";
  const known = {};
  const colour = (name) => (known[name] ??= style.getPropertyValue(`--${name}`));
  const label = (text, x, y, align = "left", ink = "muted") => {
    pen.fillStyle = colour(ink);
    pen.textAlign = align;
    pen.fillText(text, x, y);
  };
  const box = (ink, ...rectangle) => {
    pen.fillStyle = colour(ink);
    pen.fillRect(...rectangle);
  };
  return { pen, width, colour, label, box };
}

/** The least of 1, 2 and 5 times a power of ten that is at least `value`. */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}

/** Shows beside the pointer the lines that `describe(x, y)` gives, if it gives any. */
export function explain(canvas, describe) {
  const tip = $("#tip");
  canvas.onpointermove = (event) => {
    const lines = describe(event.offsetX, event.offsetY);
    tip.hidden = !lines;
    if (!lines) return;
    tip.textContent = lines.join("\n");
    const room = document.documentElement.clientWidth - tip.offsetWidth - 4;
    tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, room))}px`;
    tip.style.top = `${Math.max(4, event.clientY - tip.offsetHeight - 10)}px`;
  };
  canvas.onpointerleave = () => (tip.hidden = true);
}
