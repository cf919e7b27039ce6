// A file that the user attached: what is sent for it, and how it is shown.
import { element, find, fromTemplate } from "./dom.js";
import { bytes, count, size } from "./format.js";
import { uprightWebp } from "./webp.js";

// Browsers have no type for some of the containers that the server reads.
const VIDEO_NAME = /\.(mkv|mov|avi|flv|wmv|m2?ts|ts|mpe?g|ivf)$/i;
// The file travels as one string, and browsers end those at about 512 MiB.
const MAX_BYTES = 350e6;
// Rounding to whole tokens takes at most this many pixels off a side.
const ROUNDING_PIXELS = 16;

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. It may be a folder, or have moved.`));
    reader.readAsDataURL(file);
  });
}

export class Attachment {
  view = fromTemplate("attachment-view");
  previewUrl; // stays undefined if the browser cannot show the file
  #file;
  #dataUrl;
  #sizes; // as the model last saw it

  constructor(file) {
    if (file.size === 0) throw new Error(`${file.name} is empty.`);
    if (file.size > MAX_BYTES) throw new Error(`${file.name} is larger than ${bytes(MAX_BYTES)}.`);
    this.#file = file;
    this.name = file.name;
    this.isVideo = file.type.startsWith("video/") || VIDEO_NAME.test(file.name);
    find(".name", this.view).textContent = file.name;
    find(".facts", this.view).textContent = bytes(file.size);
    find(".remove", this.view).setAttribute("aria-label", `Remove ${file.name}`);
    const ending = file.name.match(/\.(\w{1,4})$/)?.[1] ?? "file";
    find(".preview", this.view).append(element("span", { className: "badge" }, ending.toUpperCase()));
    this.previewed = this.#preview().catch(() => {}); // the badge stays, and the server judges the file
  }

  async #preview() {
    const url = URL.createObjectURL(this.isVideo ? this.#file : await uprightWebp(this.#file));
    const node = this.isVideo ? element("video", { muted: true, preload: "metadata" }) : element("img", { alt: "" });
    try {
      await new Promise((resolve, reject) => {
        Object.assign(node, { onload: resolve, onloadedmetadata: resolve, onerror: reject, src: url });
      });
      find(".preview", this.view).replaceChildren(node);
      this.previewUrl = url;
    } finally {
      if (!this.previewUrl) URL.revokeObjectURL(url);
    }
  }

  // A video has no room for its controls in the composer.
  async setSent(sent) {
    await this.previewed;
    find("video", this.view)?.toggleAttribute("controls", sent);
  }

  // The file's own bytes go to the server. They are read once, so later turns outlive a change to the file.
  async part() {
    this.#dataUrl ??= await readAsDataUrl(this.#file);
    const type = this.isVideo ? "video_url" : "image_url";
    return { type, [type]: { url: this.#dataUrl } };
  }

  // Takes this file's entries of a reply's `media`. Returns a notice if it is newly shrunk.
  describe(entries) {
    const [first] = entries;
    const tokens = entries.reduce((sum, entry) => sum + entry.tokens, 0);
    let extent = size(first.original_size);
    if (first.page) extent = count(entries.length, "page");
    if (first.frames) extent = `${count(first.frames, "frame")} at ${size(first.resized_size)}`;
    find(".facts", this.view).textContent = `${extent} · ${count(tokens, "token")}`;

    const shrunk = entries.find(({ original_size: from, resized_size: to }) =>
      Math.max(from.width - to.width, from.height - to.height) > ROUNDING_PIXELS);
    const before = this.#sizes;
    this.#sizes = shrunk && `from ${size(shrunk.original_size)} to ${size(shrunk.resized_size)}`;
    if (this.isVideo || !shrunk || this.#sizes === before) return undefined;
    return `${this.name} was shrunk ${this.#sizes}. For more detail, raise the pixel limit in Settings.`;
  }

  async release() {
    await this.previewed;
    if (this.previewUrl) URL.revokeObjectURL(this.previewUrl);
  }
}
