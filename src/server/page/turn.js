// One question and its reply, on the screen.
import { element, find, fromTemplate } from "./dom.js";
import { Figure } from "./figure.js";
import { findMarks } from "./marks.js";
import { Speed } from "./speed.js";

const COPIED_MS = 1500;

export class Turn {
  view = fromTemplate("turn-view");
  answer = "";
  reasoning = "";
  finishReason;
  replyTokens;
  #pictures = [];
  #figure;
  #speed;
  #frame; // the pending paint

  constructor(draft) {
    this.draft = draft;
    this.#find(".question ul").append(...draft.attachments.map((attachment) => attachment.view));
    this.#find(".question p").textContent = draft.text;
    this.#find(".copy").hidden = !navigator.clipboard; // only HTTPS and loopback have one
    this.#find(".copy").onclick = async ({ target }) => {
      await navigator.clipboard.writeText(this.answer);
      target.textContent = "Copied";
      setTimeout(() => { target.textContent = "Copy"; }, COPIED_MS);
    };
  }

  // Reads the stream to its end. `attachments` are the whole conversation's, by their field in the request.
  async receive(stream, model, attachments) {
    this.#find(".author").textContent = model.id;
    this.#speed = new Speed();
    for await (const [chunk, arrivalMs] of stream) {
      if (chunk.media) this.#takeMedia(chunk.media, attachments);
      const { delta = {}, finish_reason: finishReason } = chunk.choices[0] ?? {};
      this.answer += delta.content ?? "";
      this.reasoning += delta.reasoning_content ?? "";
      this.finishReason ??= finishReason;
      this.replyTokens = chunk.usage?.completion_tokens;
      this.#speed.add(chunk, arrivalMs);
      this.#frame ??= requestAnimationFrame(() => this.#paint());
    }
  }

  finish(note) {
    this.#paint();
    if (note) this.#addNote(note);
    this.#find(".waiting").hidden = true;
    this.#find(".reply").setAttribute("aria-busy", "false");
  }

  #find(selector) {
    return find(selector, this.view);
  }

  #addNote(text) {
    this.#find(".notes").append(element("p", {}, text));
  }

  #takeMedia(entries, attachments) {
    for (const [field, attachment] of attachments) {
      const notice = attachment.describe(entries.filter((entry) => entry.field === field));
      if (notice) this.#addNote(notice);
    }
    // After a video, marks are about its frames, and would be wrong on an earlier picture.
    if (entries.at(-1)?.type !== "image") return;
    const pictures = entries.filter((entry) => entry.type === "image");
    this.#pictures = pictures.map((media) => ({ media, attachment: attachments.get(media.field) }));
  }

  // Appends only what is new, so that a selection survives.
  #showText(selector, text) {
    if (!text) return;
    const holder = this.#find(selector);
    const node = holder.firstChild ?? holder.appendChild(new Text());
    node.appendData(text.slice(node.length));
  }

  #paint() {
    cancelAnimationFrame(this.#frame);
    this.#frame = undefined;
    const figures = this.#speed.figures();
    this.#showText(".reasoning", this.reasoning.trimStart());
    this.#showText(".answer", this.answer.replace(/^\n+/, ""));
    this.#find("details").hidden = !this.reasoning.trim();
    this.#find(".waiting").hidden = figures.length > 0;
    this.#find("footer").hidden = figures.length === 0;
    this.#find(".speed").replaceChildren(...figures.map((figure) => element("li", {}, figure)));

    const marks = this.#pictures.length ? findMarks(this.answer) : [];
    if (!marks.length) return;
    if (!this.#figure) {
      this.#figure = new Figure(this.#pictures);
      this.#find(".answer").after(this.#figure.view);
    }
    this.#figure.setMarks(marks);
  }
}
