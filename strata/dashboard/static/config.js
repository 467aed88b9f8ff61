// What was asked, beside what runs.

import { $, el, fill } from "./dom.js";

let config = null;

/** A value as it is written on the command line. */
function text(value) {
  if (typeof value === "boolean") return value ? "on" : "off";
  if (Array.isArray(value)) return value.join(",") || "none";
  if (value === null || typeof value !== "object") return `${value ?? ""}` || "none";
  return text(Object.entries(value).map((pair) => pair.join("=")));
}

/** A line for the command and one for each flag, quoted for a shell. */
function argvLines({ argv, settings }) {
  const lines = [];
  for (const word of argv) {
    if (!lines.length || word.startsWith("--")) lines.push([]);
    lines.at(-1).push(/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`);
  }
  return lines.map((words) => {
    const changed = settings[words[0].slice(2).split("=")[0]]?.reason;
    return el(changed ? "span.changed" : "span", {}, words.join(" "));
  });
}

// Changed first, then given, then settled by the engine.
const KINDS = ["changed", "given", "settled", "default"];

function kindOf({ requested, effective, source, reason }) {
  if (source !== "default") return reason ? "changed" : "given";
  return reason || (text(requested) !== text(effective) && effective !== null) ? "settled" : "default";
}

function row([name, setting]) {
  const [asked, used, kind] = [text(setting.requested), text(setting.effective), kindOf(setting)];
  const value = setting.reason && asked !== used ? `${asked} → ${used}` : used;
  const source = kind === "settled" && asked === "auto" ? "auto" : setting.source;
  const item = el(`li.${kind}`, {}, el("span", {}, name), el("span", {}, value), el("span.source", {}, source));
  if (setting.reason) item.append(el(kind === "changed" ? "p.reason" : "p.reason.note", {}, setting.reason));
  return item;
}

export function showConfig(latest = config) {
  config = latest;
  const kinds = $("#defaults").checked ? KINDS : KINDS.slice(0, -1);
  const settings = Object.entries(config.settings);
  const shown = kinds.flatMap((kind) => settings.filter(([, setting]) => kindOf(setting) === kind));
  fill($("#settings"), ...shown.map(row));
  fill($("#argv"), ...argvLines(config));
  fill($("#fingerprint"), config.fingerprint);
  fill($("#notices"), ...config.notices.map((notice) => el("li", {}, `Notice: ${notice}`)));
}

$("#defaults").onchange = () => showConfig();
