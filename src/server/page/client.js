// Calls to the server. Paths are relative, so the page works under a proxy's prefix.
import { askForKey, keyHeader } from "./key.js";

async function failure(response) {
  const body = await response.json().catch(() => null);
  return new Error(body?.error?.message ?? `The server answered ${response.status} ${response.statusText}`.trim());
}

async function call(path, options = {}) {
  for (;;) {
    const response = await fetch(path, { ...options, headers: { ...options.headers, ...keyHeader() } }).catch(() => {
      throw new Error("The server cannot be reached. Is qvl serve still running?");
    });
    if (response.ok) return response;
    if (response.status !== 401) throw await failure(response);
    if (!(await askForKey())) throw new Error("This server needs its API key. Send a message to enter it.");
  }
}

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

// Yields [chunk, arrivalMs]. Chunks that arrived together have one time.
export async function* streamChat(request, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await call("v1/chat/completions", { method: "POST", headers, body: JSON.stringify(request), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection to the server was lost.");
    const arrivalMs = performance.now();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield [chunk, arrivalMs];
    }
  }
}
