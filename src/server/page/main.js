// The conversation: sending, stopping and starting afresh.
import { streamChat } from "./client.js";
import { focusDraft, restoreDraft, setBusy, startComposer } from "./composer.js";
import { find } from "./dom.js";
import { count } from "./format.js";
import { chosenModel, refreshModels } from "./models.js";
import { buildRequest, withFileNames } from "./request.js";
import { followEnd } from "./scroll.js";
import { editSettings, settingsFor } from "./settings.js";
import { announce, clearError, showError } from "./status.js";
import { Turn } from "./turn.js";

let turns = [];
let running; // the AbortController of the reply that is on its way

// Resolves to a note on how the reply ended, if it needs one.
async function answer(turn, signal) {
  if (!chosenModel()) await refreshModels();
  const model = chosenModel();
  const settings = settingsFor(model);
  const { request, attachments } = await buildRequest(turns, model, settings);
  await turn.receive(streamChat(request, signal), model, attachments).catch((error) => {
    throw new Error(withFileNames(error.message, attachments));
  });
  if (turn.finishReason !== "length") return turn.answer.trim() ? undefined : "The model gave no answer.";
  if (turn.replyTokens === settings.maxTokens)
    return `The reply was cut off at ${count(settings.maxTokens, "token")}. Raise max tokens in Settings.`;
  return "The reply was cut off: it reached the server's token limit, or the conversation filled the model's context.";
}

function finish(turn, note) {
  turn.finish(note);
  announce([turn.answer, note].filter(Boolean).join("\n"));
}

// A reply that had begun stays. Otherwise the question goes back to the composer.
function interrupt(turn, error, stopped) {
  if (turn.answer || turn.reasoning) {
    finish(turn, stopped ? "Stopped." : `The reply is incomplete. ${error.message}`);
    return;
  }
  turns.pop();
  turn.view.remove();
  restoreDraft(turn.draft);
  if (stopped) announce("Stopped.");
  else showError(error);
}

async function send(draft) {
  const turn = new Turn(draft);
  const { signal } = (running = new AbortController());
  turns.push(turn);
  find("#turns").append(turn.view);
  clearError();
  announce("Waiting for the reply.");
  setBusy(true);
  followEnd();
  try {
    finish(turn, await answer(turn, signal));
  } catch (error) {
    if (turns.includes(turn)) interrupt(turn, error, signal.aborted);
  } finally {
    setBusy(false);
  }
}

function newChat() {
  running?.abort();
  for (const attachment of turns.flatMap((turn) => turn.draft.attachments)) attachment.release();
  turns = [];
  find("#turns").replaceChildren();
  clearError();
  announce("New chat.");
  focusDraft();
}

startComposer(send);
find("#stop").onclick = () => running.abort();
find("#new-chat").onclick = newChat;
find("#open-settings").onclick = () => editSettings(chosenModel());
find("#error button").onclick = () => {
  clearError();
  focusDraft();
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing && !find("dialog[open]")) running?.abort();
};
refreshModels().catch(showError);
