// The API key, which is kept for this tab alone.
import { askWith, find } from "./dom.js";
import { stored } from "./storage.js";

const key = stored("sessionStorage", "qvl.key");

export const keyHeader = () => (key.get() ? { Authorization: `Bearer ${key.get()}` } : {});

// Resolves to whether the user gave a key.
export async function askForKey() {
  find("#key-reason").textContent = key.get() ? "The server refused that key." : "This server needs its API key.";
  const input = find("#key input");
  const given = await askWith(find("#key"));
  if (given) key.set(input.value.trim());
  input.value = "";
  return given;
}
