// The picker of the model and its adapters.
import { listModels } from "./client.js";
import { element, find } from "./dom.js";

const picker = find("#model");
let models = [];

export const chosenModel = () => models.find((model) => model.id === picker.value);

function show(list) {
  const chosen = list.find((model) => model.id === picker.value) ?? list.find((model) => model.default) ?? list[0];
  const options = (entries) => entries.map(({ id }) => new Option(id, id));
  const adapters = list.filter((model) => model.parent);
  picker.replaceChildren(...options(list.filter((model) => !model.parent)));
  if (adapters.length) picker.append(element("optgroup", { label: "Adapters" }, ...options(adapters)));
  picker.value = chosen.id;
  picker.disabled = false;
  document.body.classList.toggle("text-only", !chosen.vision);
  models = list;
}

let pending;

// Adapters come and go while the server runs. An unchanged list leaves an open picker alone.
export function refreshModels() {
  const names = (list) => JSON.stringify(list.map((model) => model.id));
  pending ??= listModels()
    .then((list) => (names(list) === names(models) ? (models = list) : show(list)))
    .finally(() => { pending = undefined; });
  return pending;
}

picker.addEventListener("focus", () => refreshModels().catch(() => {})); // the next message reports any failure
