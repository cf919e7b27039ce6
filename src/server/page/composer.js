// The draft: its text, and the files that were picked, pasted or dropped.
import { Attachment } from "./attachment.js";
import { find } from "./dom.js";
import { announce, clearError, showError } from "./status.js";

const IME_KEY_CODE = 229; // all that marks the Enter which ends a composition in Safari
const form = find("#composer");
const input = find("#draft");
const picker = find("#files");
const dropHint = find("#drop-hint");
let attachments = [];
let busy = false;

function refresh() {
  find("#tray").replaceChildren(...attachments.map((attachment) => attachment.view));
  refreshText();
}

function refreshText() {
  find("#send").disabled = !input.value.trim() && !attachments.length;
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight + 1}px`; // scrollHeight is rounded
}

function attach(files) {
  clearError();
  const before = attachments.length;
  for (const file of files) {
    try {
      const attachment = new Attachment(file);
      find(".remove", attachment.view).onclick = () => detach(attachment);
      attachments.push(attachment);
    } catch (error) {
      showError(error);
    }
  }
  const added = attachments.slice(before).map(({ name }) => name);
  if (added.length) announce(`Attached ${added.join(", ")}`);
  refresh();
  input.focus();
}

function detach(attachment) {
  attachments = attachments.filter((other) => other !== attachment);
  attachment.release();
  refresh();
  input.focus();
}

function takeDraft() {
  const draft = { text: input.value.trim(), attachments };
  for (const attachment of attachments) attachment.setSent(true);
  input.value = "";
  attachments = [];
  refresh();
  return draft;
}

// Puts an unanswered draft back, ahead of whatever was written since.
export function restoreDraft(draft) {
  for (const attachment of draft.attachments) attachment.setSent(false);
  input.value = [draft.text, input.value].filter(Boolean).join("\n");
  attachments = [...draft.attachments, ...attachments];
  refresh();
}

export const focusDraft = () => input.focus();

export function setBusy(value) {
  busy = value;
  if (document.activeElement.matches("#send, #stop")) input.focus();
  find("#send").hidden = busy;
  find("#stop").hidden = !busy;
}

function acceptFiles() {
  find("#attach").onclick = () => picker.click();
  picker.onchange = () => {
    attach(picker.files);
    picker.value = "";
  };
  document.onpaste = (event) => {
    const { files, types } = event.clipboardData;
    // Office programs add a picture of the text that was copied.
    const isText = types.includes("text/plain") && types.includes("text/html");
    if (!files.length || isText || find("dialog[open]")) return;
    event.preventDefault();
    attach(files);
  };
  document.ondragover = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    dropHint.hidden = false;
  };
  document.ondragleave = (event) => {
    if (!event.relatedTarget) dropHint.hidden = true;
  };
  document.ondrop = (event) => {
    dropHint.hidden = true;
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  };
}

// `send` gets each draft: {text, attachments}.
export function startComposer(send) {
  acceptFiles();
  form.onsubmit = (event) => {
    event.preventDefault();
    if (busy || find("#send").disabled) return;
    input.focus();
    send(takeDraft());
  };
  input.oninput = refreshText;
  input.onkeydown = (event) => {
    const isComposing = event.isComposing || event.keyCode === IME_KEY_CODE;
    const isTouch = matchMedia("(pointer: coarse)").matches; // there, Enter is the only way to a new line
    if (event.key !== "Enter" || event.shiftKey || isComposing || isTouch) return;
    event.preventDefault();
    form.requestSubmit();
  };
  for (const example of find("#examples").children) {
    example.onclick = () => {
      input.setRangeText(example.textContent, input.selectionStart, input.selectionEnd, "end");
      refresh();
      input.focus();
    };
  }
  addEventListener("resize", refreshText);
  refresh();
}
