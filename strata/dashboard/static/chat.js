// A small chat through the public API. The conversation lives in this page alone.

import { call, events } from "./api.js";
import { $, el, plural, rate } from "./dom.js";

const [form, input, button, log] = ["#chat form", "#chat textarea", "#chat form button", "#turns"].map($);
let messages = [];
let running = null; // aborts the reply that is being written

// A GPU writes hundreds of events a second: too many to lay the log out for each.
const FLUSH_MS = 80;
const pending = [];

/** Makes the pending changes, and keeps the end in view unless the reader has scrolled from it. */
function flush() {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  for (const change of pending.splice(0)) change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function describe({ predicted_n, predicted_per_second, draft_n, draft_n_accepted }) {
  const drafts = draft_n ? `, ${draft_n_accepted} of ${plural(draft_n, "draft")} kept` : "";
  return `${plural(predicted_n, "token")}, ${rate(predicted_per_second)} a second${drafts}`;
}

async function stream(conversation, [thinking, answer, note], signal) {
  const body = JSON.stringify({ messages: conversation, stream: true });
  for await (const event of events(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    if (event.error) throw new Error(event.error.message);
    const delta = event.choices[0]?.delta ?? {};
    pending.push(() => {
      if (delta.reasoning_content) thinking.append(delta.reasoning_content);
      if (delta.content) answer.append(delta.content);
      if (event.timings) note.append(describe(event.timings));
    });
  }
}

async function send(content) {
  const conversation = messages;
  const parts = [el("p.thinking"), el("p.answer"), el("p.note")];
  const turn = el("div.turn.assistant", {}, ...parts);
  log.append(el("div.turn.user", {}, content), turn);
  log.scrollTop = log.scrollHeight;
  conversation.push({ role: "user", content });
  running = new AbortController();
  button.textContent = "Stop";
  const timer = setInterval(flush, FLUSH_MS);
  try {
    await stream(conversation, parts, running.signal);
  } catch (error) {
    if (!running.signal.aborted) pending.push(() => turn.after(el("div.turn.fault", {}, error.message)));
  }
  clearInterval(timer);
  flush();
  if (!turn.textContent) turn.remove();
  // Some templates refuse two turns of the user in a row.
  if (parts[1].textContent) conversation.push({ role: "assistant", content: parts[1].textContent });
  else conversation.pop();
  running = null;
  button.textContent = "Send";
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (running) return running.abort();
  if (input.value.trim()) send(input.value);
  input.value = "";
};

input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
};

$("#clear").onclick = () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
};
