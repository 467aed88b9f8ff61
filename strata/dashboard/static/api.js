// Paths are relative, so that the page also works under a reverse proxy's prefix.

const KEY = "strata-api-key";

export const hasKey = () => KEY in sessionStorage;
export const setKey = (key) => sessionStorage.setItem(KEY, key);

/** Resolves to a response with status 200. A refusal throws an error that has its `status`. */
export async function call(path, options = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const response = await fetch(path, { headers, cache: "no-store", ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? `status ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** Yields the JSON of each server-sent event. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}
