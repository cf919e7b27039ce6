// Finds the boxes and points in a reply, whole or still streaming. A mark is {label, xy}, in the model's
// coordinates: [x, y] for a point, and two or more corners for a box.

const numbersIn = (text) => (text.match(/-?\d+(\.\d+)?/g) ?? []).map(Number);

// Each JSON object that has closed, so a list that was cut off still gives its finished items.
function* jsonObjects(text) {
  const starts = [];
  const token = /"(?:[^"\\\n]|\\.)*"|[{}]/g;
  for (let match; (match = token.exec(text)); ) {
    if (match[0] === "{") starts.push(match.index);
    else if (!starts.length) token.lastIndex = match.index + 1; // a quote in prose opens no string
    else if (match[0] === "}") {
      try {
        yield JSON.parse(text.slice(starts.pop(), token.lastIndex));
      } catch {} // braces in prose or code
    }
  }
}

// Qwen2.5-VL and Qwen3-VL: {"bbox_2d": [x1, y1, x2, y2], "label": "cat"} and {"point_2d": [x, y]}.
function* jsonMarks(text) {
  for (const object of jsonObjects(text)) {
    const label = object.label ?? object.text_content ?? Object.values(object).find((v) => typeof v === "string");
    for (const [value, length] of [[object.bbox_2d, 4], [object.point_2d, 2]]) {
      if (!Array.isArray(value)) continue;
      for (const xy of Array.isArray(value[0]) ? value : [value]) {
        if (xy?.length !== length || !Array.isArray(xy)) continue;
        yield { label: typeof label === "object" ? "" : String(label ?? ""), xy: xy.map(parseFloat) };
      }
    }
  }
}

// Qwen2.5-VL: <points x1="10" y1="20" x2="30" y2="40" alt="cats">cats</points>, or <point x="10" y="20">.
function* xmlMarks(text) {
  for (const [, tag, inside] of text.matchAll(/<points?\s([^<>]*)>([^<]*)<\/points?>/g)) {
    const attributes = new Map([...tag.matchAll(/(\w+)="([^"]*)"/g)].map(([, name, value]) => [name, value]));
    const label = inside.trim() || (attributes.get("alt") ?? "");
    for (const [name, x] of attributes) {
      if (/^x\d*$/.test(name)) yield { label, xy: [x, attributes.get(`y${name.slice(1)}`)].map(parseFloat) };
    }
  }
}

// Qwen2-VL: <|object_ref_start|>cat<|object_ref_end|><|box_start|>(x1,y1),(x2,y2)<|box_end|>. A label names every
// box up to the next label. A box with one corner is a point, and a quad has four.
function* tokenMarks(text) {
  let label = "";
  for (const [, kind, inside] of text.matchAll(/<\|(object_ref|box|quad)_start\|>((?:(?!<\|).)*)<\|\1_end\|>/gs)) {
    if (kind === "object_ref") label = inside.trim();
    else yield { label, xy: numbersIn(inside) };
  }
}

export function findMarks(text) {
  const isValid = ({ xy }) => [2, 4, 8].includes(xy.length) && xy.every(Number.isFinite);
  return [...jsonMarks(text), ...xmlMarks(text), ...tokenMarks(text)].filter(isValid);
}
