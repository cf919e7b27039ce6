// The settings dialog. A field that is left empty leaves the choice to the server.
import { askWith, find } from "./dom.js";
import { number } from "./format.js";
import { stored } from "./storage.js";

const form = find("#settings form");
const saved = stored("localStorage", "qvl.settings");

export async function editSettings(model) {
  const values = new URLSearchParams(saved.get());
  for (const field of form.querySelectorAll("[name]")) field.value = values.get(field.name) ?? "";
  const pixels = model?.interactive_max_pixels;
  form.elements.maxPixels.placeholder = pixels ? number(pixels) : "The server's limit";
  if (await askWith(find("#settings"))) saved.set(new URLSearchParams(new FormData(form)).toString());
}

export function settingsFor(model) {
  const values = new URLSearchParams(saved.get());
  const numeric = (name) => (values.get(name) ? Number(values.get(name)) : undefined);
  return {
    system: values.get("system")?.trim(),
    temperature: numeric("temperature"),
    maxTokens: numeric("maxTokens"),
    maxPixels: numeric("maxPixels") ?? model.interactive_max_pixels ?? undefined,
  };
}
