// The error above the composer, and words for screen readers.
import { find } from "./dom.js";

export function showError(error) {
  find("#error").hidden = false;
  find("#error p").textContent = error.message;
  announce("");
}

export function clearError() {
  find("#error").hidden = true;
  find("#error p").textContent = "";
}

export function announce(text) {
  find("#announcer").textContent = text;
}
