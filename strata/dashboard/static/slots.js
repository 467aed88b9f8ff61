// Who runs, who waits, and the KV pages that they hold.

import { $, el, figure, fill, meter, number, plural } from "./dom.js";

const MOST_LABELLED = 16;

function cell(slot, use, labelled) {
  if (!use) return el("li", { title: `Slot ${slot}: free` });
  const generated = use.tokens - use.prompt_tokens;
  const read = Math.min(use.computed_tokens, use.prompt_tokens);
  const work = generated ? `${plural(generated, "token")} generated` : `${number(read)} sent`;
  const attributes = {
    title: `Slot ${slot}: a prompt of ${plural(use.prompt_tokens, "token")}, ${work}`,
    "data-colour": generated ? "verified" : "prompt",
    style: { "--done": `${(100 * read) / use.prompt_tokens}%` },
  };
  return el("li", attributes, labelled ? number(use.tokens) : "");
}

export function showSlots({ driver, slots }) {
  const panel = $("#slots > :last-child");
  if (!driver) return fill(panel, el("p.note", {}, "The driver does not answer."));
  const uses = new Map(slots.map((use) => [use.slot, use]));
  const labelled = driver.slots <= MOST_LABELLED;
  const cells = Array.from({ length: driver.slots }, (_, slot) => cell(slot, uses.get(slot), labelled));
  const size = labelled ? 56 : driver.slots <= 64 ? 20 : 9;
  const { pages, cached_pages: cached } = driver;
  const used = pages - driver.free_pages;
  fill(
    panel,
    el(
      "dl.figures",
      {},
      figure("running", `${slots.length} of ${driver.slots}`),
      figure("waiting", number(driver.waiting)),
      figure("prefixes", number(driver.cached_prefixes)),
    ),
    el("ol.cells", { style: { "--cell": `${size}px` } }, ...cells),
    meter("KV pages", `${number(used)} in use, ${number(cached)} cached, of ${number(pages)}`, [
      ["state", used / pages],
      ["other", cached / pages],
    ]),
  );
}
