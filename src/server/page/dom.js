// Strings reach the document only as text: no module parses HTML.

export const find = (selector, within = document) => within.querySelector(selector);

export const fromTemplate = (id) => document.getElementById(id).content.firstElementChild.cloneNode(true);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Opens a modal dialog, and resolves to whether its form was submitted.
export function askWith(dialog) {
  let submitted = false;
  find("form", dialog).onsubmit = () => { submitted = true; };
  find(".cancel", dialog).onclick = () => dialog.close();
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(submitted), { once: true }));
}
