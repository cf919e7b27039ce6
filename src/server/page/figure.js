// Draws a reply's boxes and points on the original picture.
import { element, find, fromTemplate } from "./dom.js";
import { count } from "./format.js";

const FIRST_HUE = 145;
const HUE_STEP = 137.5; // the golden angle keeps any number of labels apart

// The least and greatest of every other coordinate, in pixels of the original picture.
function span(xy, axis, scale, side) {
  const values = xy.filter((_, index) => index % 2 === axis).map((value) => Math.min(Math.max(value * scale, 0), side));
  return [Math.min(...values), Math.max(...values)];
}

function drawMark({ label, xy }, media, hue) {
  const { width, height } = media.original_size;
  const [left, right] = span(xy, 0, media.boxes.scale_x, width);
  const [top, bottom] = span(xy, 1, media.boxes.scale_y, height);
  const at = (x, y) => `(${Math.round(x)}, ${Math.round(y)})`;
  const kind = xy.length === 2 ? "point" : "box";
  const place = kind === "point" ? `point at ${at(left, top)}` : `box from ${at(left, top)} to ${at(right, bottom)}`;

  const mark = element("li", { className: `mark ${kind}`, title: label ? `${label}: ${place}` : place },
    element("span", { className: "label" }, label), element("span", { className: "unseen" }, ` ${place}`));
  mark.classList.toggle("near-top", top < 0.08 * height);
  mark.classList.toggle("near-right", left > 0.6 * width);
  mark.style.setProperty("--hue", hue);
  Object.assign(mark.style, {
    left: `${(100 * left) / width}%`,
    top: `${(100 * top) / height}%`,
    width: `${(100 * (right - left)) / width}%`,
    height: `${(100 * (bottom - top)) / height}%`,
  });
  return mark;
}

export class Figure {
  view = fromTemplate("figure-view");
  #picker = find("select", this.view);
  #pictures;
  #marks = [];

  // `pictures` are {attachment, media}. A reply does not say which one it means, so the user can choose.
  constructor(pictures) {
    this.#pictures = pictures;
    const names = pictures.map(({ attachment, media }) => attachment.name + (media.page ? `, page ${media.page}` : ""));
    this.#picker.append(...names.map((name) => new Option(name)));
    this.#picker.selectedIndex = pictures.length - 1;
    this.#picker.hidden = pictures.length === 1;
    find(".name", this.view).textContent = this.#picker.hidden ? names[0] : "";
    this.#picker.onchange = () => {
      this.#showPicture();
      this.#drawMarks();
    };
    this.#showPicture();
  }

  setMarks(marks) {
    if (marks.length === this.#marks.length) return; // a reply only grows
    this.#marks = marks;
    this.#drawMarks();
  }

  async #showPicture() {
    const { attachment, media } = this.#pictures[this.#picker.selectedIndex];
    find(".frame", this.view).style.setProperty("--ratio", media.original_size.width / media.original_size.height);
    await attachment.previewed;
    const url = media.page > 1 ? undefined : attachment.previewUrl;
    const image = find("img", this.view);
    if (url) Object.assign(image, { src: url, alt: attachment.name });
    image.hidden = !url;
    find(".blank", this.view).hidden = Boolean(url);
  }

  #drawMarks() {
    const { media } = this.#pictures[this.#picker.selectedIndex];
    const labels = [...new Set(this.#marks.map((mark) => mark.label))];
    const drawn = this.#marks.map((mark) => drawMark(mark, media, FIRST_HUE + HUE_STEP * labels.indexOf(mark.label)));
    find("ul", this.view).replaceChildren(...drawn);
    const points = this.#marks.filter((mark) => mark.xy.length === 2).length;
    const boxes = this.#marks.length - points;
    const counts = [boxes && count(boxes, "box", "boxes"), points && count(points, "point")];
    find(".count", this.view).textContent = `${counts.filter(Boolean).join(" and ")} on`;
  }
}
