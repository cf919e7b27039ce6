// qvl turns a WebP upright by its EXIF tag, and Chromium does not, so boxes would land in the wrong place.

const ORIENTATION_TAG = 0x0112;
// By orientation: the matrix [a, b, c, d] that turns the picture upright about its centre.
const TURNS = {
  2: [-1, 0, 0, 1],
  3: [-1, 0, 0, -1],
  4: [1, 0, 0, -1],
  5: [0, 1, 1, 0],
  6: [0, 1, -1, 0],
  7: [0, -1, -1, 0],
  8: [0, -1, 1, 0],
};

const fourLetters = (view, at) => String.fromCharCode(...new Uint8Array(view.buffer, at, 4));

function findExif(view) {
  for (let at = 12; at + 8 <= view.byteLength; ) {
    if (fourLetters(view, at) === "EXIF") return at + 8;
    const size = view.getUint32(at + 4, true);
    at += 8 + size + (size % 2);
  }
  return undefined;
}

// Returns the orientation and resets it to 1, so that no browser turns the picture a second time.
function takeOrientation(view, exif) {
  const tiff = fourLetters(view, exif) === "Exif" ? exif + 6 : exif;
  const little = fourLetters(view, tiff).startsWith("II");
  const directory = tiff + view.getUint32(tiff + 4, little);
  for (let index = 0; index < view.getUint16(directory, little); index++) {
    const entry = directory + 2 + 12 * index;
    if (view.getUint16(entry, little) !== ORIENTATION_TAG) continue;
    const orientation = view.getUint16(entry + 8, little);
    view.setUint16(entry + 8, 1, little);
    return orientation;
  }
  return 1;
}

// Resolves to a blob to show: the file itself, unless it is a WebP that needs turning.
export async function uprightWebp(file) {
  if ((await file.slice(8, 12).text()) !== "WEBP") return file;
  const view = new DataView(await file.arrayBuffer());
  const exif = findExif(view);
  const turn = exif && TURNS[takeOrientation(view, exif)];
  if (!turn) return file;

  const picture = await createImageBitmap(new Blob([view]));
  const { width, height } = picture;
  const canvas = turn[0] ? new OffscreenCanvas(width, height) : new OffscreenCanvas(height, width);
  const context = canvas.getContext("2d");
  context.setTransform(...turn, canvas.width / 2, canvas.height / 2);
  context.drawImage(picture, -width / 2, -height / 2);
  return canvas.convertToBlob();
}
